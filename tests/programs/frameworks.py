"""Trains under one framework, silently, and writes what the probe should have seen: frameworks.py MODE OUT"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

MODE, OUT = sys.argv[1:]
STEPS, ACCUMULATE = 12, 2
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
losses, norms = [], []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 8))
        self.dead = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return {"loss": (self.body(x) + 0 * self.dead(x) - 3 * x - 2).square().mean()}


def note(loss):
    losses.append(loss.item() / ACCUMULATE)
    return loss


torch.manual_seed(0)
model = Net()
data = torch.randn(STEPS * ACCUMULATE, 32, 8) + RANK / 10


def plain(model, scaled=False, compiled=False):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)

    def backward(batch):
        loss = model(batch)["loss"]
        scaler.scale(loss / ACCUMULATE).backward()
        return loss.detach()

    def update():
        scaler.unscale_(optimizer)
        norm = model.clip_grad_norm_(0.1) if MODE == "fsdp1" else nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer) if scaled else optimizer.step()
        scaler.update()
        optimizer.zero_grad()
        return norm

    if compiled:
        backward, update = (torch.compile(each, backend="aot_eager") for each in (backward, update))
    for window in data.split(ACCUMULATE):
        for batch in window:
            note(backward(batch))
        norms.append(float(update()))


def with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
        "bf16": {"enabled": MODE.endswith("bf16")},
        "zero_optimization": {
            "stage": int(MODE[4]),
            "reduce_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for batch in data.to(next(model.parameters()).dtype):
        engine.backward(note(engine(batch)["loss"].float()))
        if engine.is_gradient_accumulation_boundary():
            gradients = [deepspeed.utils.safe_get_full_grad(each) for each in model.parameters()]
            norms.append(float(torch.cat([each.flatten() for each in gradients]).norm()))
        engine.step()
    if MODE == "zero1":
        engine.load_checkpoint("nowhere")


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATE, cpu=True)
    replica, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.05))
    assert accelerator.num_processes == 2
    for batch in data:
        with accelerator.accumulate(replica):
            accelerator.backward(note(replica(batch)["loss"]))
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(replica.parameters(), 0.1)))
            optimizer.step()
            optimizer.zero_grad()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    model.register_forward_hook(lambda _, __, output: {"loss": note(output["loss"])})
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ACCUMULATE, "max_grad_norm": 0.1}
    arguments = TrainingArguments(
        "trainer", max_steps=STEPS, learning_rate=0.05, logging_steps=1, save_strategy="no", **settings
    )
    trainer = Trainer(model, arguments, train_dataset=[{"x": batch} for batch in data])
    trainer.train()
    norms.extend(entry["grad_norm"] for entry in trainer.state.log_history[:-1])


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return note(self.net(batch)["loss"])

        def on_before_optimizer_step(self, optimizer):
            norms.append(float(torch.cat([each.grad.flatten() for each in self.parameters()]).norm()))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accumulate_grad_batches=ACCUMULATE, gradient_clip_val=0.1, **quiet).fit(
        Module(), data.unbind().__iter__()
    )


if MODE in ("ddp", "fsdp1", "fsdp2"):
    dist.init_process_group("gloo")
if MODE == "ddp":
    plain(nn.parallel.DistributedDataParallel(model))
elif MODE == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel

    plain(FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True))
elif MODE == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    plain(fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (WORLD,))))
elif MODE in ("scaler", "compile"):
    plain(model, scaled=MODE == "scaler", compiled=MODE == "compile")
else:
    globals()["with_deepspeed" if MODE.startswith("zero") else f"with_{MODE}"]()
if RANK == 0:
    step_losses = [sum(losses[start : start + ACCUMULATE]) for start in range(0, len(losses), ACCUMULATE)]
    with open(OUT, "w") as file:
        json.dump({"loss": step_losses, "grad_norm": norms, "rng": torch.rand(1).item()}, file)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
