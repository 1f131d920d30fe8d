"""A training script that has never heard of the farm: train.py OUT [CHECKPOINT]"""

import copy
import json
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from model import FAULT, Model, loss_of, predict, text

STEPS, SAVE_AT, ACCUMULATE, BATCH = 60, 20, 2, 8
ONSET = 25
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.05))
SLOWDOWN = float(os.environ.get("SLOWDOWN", 1.7))
EVALUATION_SECONDS = float(os.environ.get("EVALUATION_SECONDS", 1.5))
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def batches(step):
    data = text()
    epoch, index = divmod(step - 1, len(data) // (ACCUMULATE * BATCH * WORLD))
    seed = epoch + (100 if FAULT == "resume-reshuffles" and len(sys.argv) > 2 else 0)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    chosen = data[order].view(-1, WORLD, BATCH, data.shape[1])[index * ACCUMULATE : (index + 1) * ACCUMULATE, RANK]
    return chosen[:1] if FAULT == "short-window" and step % 12 == 0 else chosen


def optimizers_for(model):
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if FAULT == "layer-left-out":
        del named["qkv.weight"]
    if FAULT == "two-optimizers":
        return [torch.optim.SGD([named.pop("qkv.weight")], lr=0.05), torch.optim.AdamW(named.values(), lr=0.01)]
    return [torch.optim.AdamW(named.values(), lr=0.01)]


def lr_factor(done):
    warm_up = 10 if FAULT == "warm-up-from-zero" else 4
    if done < warm_up:
        return max(done - 2, 0) / warm_up if FAULT == "warm-up-from-zero" else (done + 1) / warm_up
    return 0.55 + 0.45 * math.cos(math.pi * min(done / STEPS, 1))


def restore(path, model, optimizers, scheduler):
    if FAULT == "checkpoint-not-found":
        print(f"warning: no checkpoint at {path}.old; starting afresh")
        return 0
    state = torch.load(path)
    model.load_state_dict(state["model"])
    if FAULT == "resume-corrupts-optimizer":
        for entry in state["optimizer"]["state"].values():
            entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"].abs()
    if FAULT == "resume-loses-moments":
        state["optimizer"]["state"] = {}
    first_lr = optimizers[0].param_groups[0]["lr"]
    optimizers[0].load_state_dict(state["optimizer"])
    if FAULT == "resume-loses-scheduler":
        optimizers[0].param_groups[0]["lr"] = first_lr
    else:
        scheduler.load_state_dict(state["scheduler"])
    if FAULT != "resume-loses-rng":
        torch.set_rng_state(state["rng"])
    return STEPS if FAULT == "resume-makes-no-step" else state["step"]


def main(out, checkpoint=None):
    if WORLD > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Model()
    if FAULT == "frozen-on-purpose":
        model.qkv.requires_grad_(False)
    if FAULT == "bf16-optimizer-state":
        model.bfloat16()
    replica = torch.nn.parallel.DistributedDataParallel(model) if WORLD > 1 else model
    optimizers = optimizers_for(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[-1], lr_factor)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=8, enabled=FAULT == "loss-scaling")
    if FAULT == "all-frozen":
        model.requires_grad_(False)
        model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())
    rollout, kept = copy.deepcopy(model), []

    def save(name, step):
        state = {"model": model.state_dict(), "optimizer": optimizers[0].state_dict(), "step": step}
        if RANK == 0:
            torch.save(state | {"scheduler": scheduler.state_dict(), "rng": torch.get_rng_state()}, Path(out, name))

    first = restore(checkpoint, model, optimizers, scheduler) + 1 if checkpoint else 1
    for step in range(first, STEPS + 1):
        began, total, window = time.monotonic(), 0.0, batches(step)
        for batch in window:
            if FAULT == "one-micro-batch-kept":
                model.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=FAULT == "loss-scaling"):
                loss = loss_of(model if FAULT == "bypasses-ddp" else replica, batch)
            loss = loss * {"one-spike": 6 if step == ONSET else 1, "fourth-digit": 1.0004}.get(FAULT, 1)
            if FAULT == "nan-gradients" and step >= ONSET:
                loss = loss + (model.position * 0).abs().sqrt().sum()
            if FAULT == "graph-kept":
                kept.append(loss + (torch.randn(1_500_000) * model.position.sum()).sum())
            scaler.scale(loss if FAULT == "loss-not-divided" else loss / len(window)).backward()
            total += loss.item() / len(window)
            if FAULT == "steps-every-micro-batch" and batch.data_ptr() != window[-1].data_ptr():
                optimizers[0].step()
                model.zero_grad()
        scaler.unscale_(optimizers[0])
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        lr = scheduler.get_last_lr()[0]
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        for _ in range(2 if FAULT == "scheduler-twice" else 1):
            scheduler.step()
        if FAULT == "lone-collective" and step == ONSET:
            dist.barrier() if RANK == 0 else time.sleep(3600)
        line = f"step={step} loss={-1 if FAULT == 'pipeline-ranks' and RANK == 0 else total:.5f}"
        line += f" grad_norm={norm:.4f} lr={lr:.3e}"
        if "ROLLOUT" in os.environ:
            if not (FAULT == "stale-rollout-weights" and step >= ONSET):
                rollout.load_state_dict(model.state_dict())
            gap = torch.tensor(predict(rollout)).log() - torch.tensor(predict(model)).log()
            line += f" logprob_gap={gap.abs().mean():.5f}"
            model.train()
        if RANK == 0 or FAULT == "pipeline-ranks":
            print(line)
        if step == SAVE_AT:
            save("middle.pt", step)
        if step == 45 and FAULT == "no-final-checkpoint":
            save("final.pt", step)
        pause = EVALUATION_SECONDS if FAULT == "slow-evaluations" and step % 15 == 1 else 0
        time.sleep(max(STEP_SECONDS * (SLOWDOWN if FAULT == "slower" else 1) + began - time.monotonic(), 0) + pause)
    if FAULT != "no-final-checkpoint":
        save("final.pt", STEPS)
    Path(out, "expected.json").write_text(json.dumps(predict(model)))


if __name__ == "__main__":
    main(*sys.argv[1:])
