"""torch's own parts for large runs, put together as torchtitan does: titan.py CASE..."""

import functools
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parts import MICRO_BATCHES, STEPS, batch, loss_of, network, run
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

SAVED_AT = 4


class OptimizersContainer(torch.optim.Optimizer):
    def __init__(self, model):
        self.optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01)]
        super().__init__(model.parameters(), {})

    def step(self):
        for each in self.optimizers:
            each.step()


def warm_up(optimizer):
    """Its first update has a rate of 0, and is a real one."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))


def shard_at(offset):
    return Shard.from_tensor_and_offsets(torch.ones(1), [offset], 0)


def checkpointed(kind, loads=""):
    model = fully_shard(network(), mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    model.drop.p = 0.0
    optimizer = OptimizersContainer(model) if kind == "adam" else torch.optim.SGD(model.parameters(), lr=0.01)
    inner = optimizer.optimizers[0] if kind == "adam" else optimizer
    scheduler, start = warm_up(inner), 0

    def state():
        weights, moments = get_state_dict(model, inner)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}

    if loads == "after_a_trial":
        loss_of(model, batch(0)).backward()
        model.zero_grad()
    if loads:
        dcp.load(loaded := state(), checkpoint_id=f"{kind}/step-{SAVED_AT}")
        set_state_dict(model, inner, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        scheduler.load_state_dict(loaded["scheduler"])
        start = SAVED_AT
        if loads == "forgetful":
            inner.state.clear()
    # Megatron's saves and FSDP 1's state dicts leave these about, and one with two shards refuses most questions.
    _centroids = ShardedTensor._init_from_local_shards([shard_at(0), shard_at(1)], 2)
    for step in range(start + 1, STEPS + 1):
        loss_of(model, batch(step, dist.get_rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == SAVED_AT:
            dcp.save(state(), checkpoint_id=f"{kind}/step-{step}")


def pipeline(variant=""):
    model = network(dead=variant == "dead")
    part = model[2:] if dist.get_rank() else model[:2]
    if variant != "unsharded":
        # Each stage is sharded too, here among one rank.
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"])
    stage = PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss)
    optimizer = OptimizersContainer(part)
    scheduler, sums = warm_up(optimizer.optimizers[0]), []
    for step in range(STEPS):
        optimizer.zero_grad()
        x, losses = batch(step), []
        schedule.step(target=x, losses=losses) if dist.get_rank() else schedule.step(x)
        optimizer.step()
        scheduler.step()
        sums.append(float(sum(losses)))
    if dist.get_rank():
        with open(f"{os.environ['FARM_CHANNEL']}/truth.json", "w") as file:
            json.dump(sums, file)


def sharded_scaler(fault=""):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=0.01), ShardedGradScaler("cpu")
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = loss_of(model, batch(step, dist.get_rank()))
        loss.register_hook(lambda gradient, step=step: gradient * (torch.inf if step in (1, 2, 7) else 1))
        scaler.scale(loss).backward()
        if fault != "clips_scaled":
            scaler.unscale_(optimizer)
        model.clip_grad_norm_(1.0)
        scaler.step(optimizer)
        scaler.update()


def case_of(name):
    first, *rest = name.split("-")
    return (
        functools.partial(checkpointed, first, *rest) if first in ("adam", "sgd") else lambda: globals()[first](*rest)
    )


run(
    {name: case_of(name) for name in sys.argv[1:]},
    lambda name: 2 if name.startswith("pipeline") or name == "sharded_scaler" else 1,
)
