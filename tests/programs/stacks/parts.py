"""What the programs have in common. Each runs its cases in forks, and each case reports to a channel of its own."""

import atexit
import gc
import importlib
import os
import sys
import traceback
import warnings
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, MICRO_BATCHES = 8, 2


class Dead(nn.Module):
    def __init__(self, is_dead):
        super().__init__()
        self.weight, self.is_dead = nn.Parameter(torch.ones(8)), is_dead

    def forward(self, x):
        return x if self.is_dead else x * self.weight


def network(dead=False):
    layers = {"body": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "drop": nn.Dropout(0.1), "gain": Dead(dead)}
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(8, 8)))


def batch(step, part=0, dtype=torch.float32):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(1000 * part + step)).to(dtype)


def loss_of(model, x):
    return (model(x) - x).float().square().mean()


def run(cases, ranks):
    """Runs the cases that the command names. `ranks` gives the number of processes for each."""
    warnings.simplefilter("ignore")
    # Optimizers import this on first use, which takes longer than all the training.
    importlib.import_module("torch._dynamo")
    gc.freeze()
    for case in sys.argv[1:]:
        (folder := Path(case).absolute()).mkdir()
        (folder / "events").touch()
        os.mkfifo(folder / "bell")
        children = [_start(cases[case], folder, rank, ranks(case)) for rank in range(ranks(case))]
        assert {os.waitpid(child, 0)[1] for child in children} == {0}, case


def _start(train, folder, rank, world):
    if child := os.fork():
        return child
    try:
        os.environ.update(FARM_CHANNEL=str(folder), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        if channel := sys.modules.get("_farm.channel"):
            channel._channel.cache_clear()
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
        torch.manual_seed(0)
        train()
        dist.barrier()
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
