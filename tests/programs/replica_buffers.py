"""Two ranks train models whose buffers or weights may drift apart. Each case's events carry its number."""

import atexit
import importlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters


class Quantiser(nn.Module):
    def __init__(self, reduces):
        super().__init__()
        self.reduces = reduces
        self.register_buffer("codebook", torch.zeros(4))
        self.register_buffer("offset", torch.full((4,), float(dist.get_rank())))
        self.register_buffer("tokens_seen", torch.zeros(()))
        self.register_buffer("cos", torch.zeros(4), persistent=False)

    def forward(self, x):
        mean = x.detach().mean(0)
        self.tokens_seen += (x > 0).sum()
        self.cos = mean.cos()
        if self.reduces:
            dist.all_reduce(mean)
        self.codebook.lerp_(mean, 0.1)
        return x - self.codebook


def train_apart(case, rank):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    averager = PeriodicModelAverager(4) if case == "averager" else None
    local_steps = 4 if case == "by-hand" else 1
    for step in range(1, 5):
        optimizer.zero_grad()
        model(torch.randn(8, 4) + rank).square().mean().backward()
        optimizer.step()
        if averager:
            averager.average_parameters(model.parameters())
        if case == "by-hand" and step % local_steps == 0:
            average_parameters(model.parameters(), None)
    dist.barrier()


def train_by_hand(case, rank):
    """No wrapper. The ranks begin with their own weights, unless their learning rates differ."""
    torch.manual_seed(0 if case == "own-rate" else rank)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank * (case == "own-rate")))
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4) + rank).square().mean().backward()
        for each in model.parameters() if case != "ensemble" else ():
            dist.all_reduce(each.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    dist.barrier()


def train_with_a_head(case, rank):
    torch.manual_seed(rank * (case == "sharded-head"))
    model, head = nn.parallel.DistributedDataParallel(nn.Linear(4, 4)), nn.ModuleDict({"head": nn.Linear(4, 2)})
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        head["head"](model(torch.randn(8, 4) + rank)).square().mean().backward()
        for each in head.parameters() if case == "reduced-head" else ():
            dist.all_reduce(each.grad)
        optimizer.step()
    dist.barrier()


def train_unevenly(case, rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for x in torch.randn(8 - 2 * rank, 8, 4) + rank:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    dist.barrier()


def train(case, rank):
    torch.manual_seed(rank)
    quantiser = Quantiser(reduces=case == "reduced")
    inner = nn.Identity() if case == "outside" else quantiser
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), inner)
    model = nn.parallel.DistributedDataParallel(layers, broadcast_buffers=case in ("broadcast", "outside"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        x = torch.randn(8, 4)
        model(quantiser(x) if case == "outside" else x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if case == "after-the-step":
            dist.broadcast(quantiser.codebook, 0)
    dist.barrier()


LOOPS = dict.fromkeys(("averager", "by-hand", "never"), train_apart) | {"uneven": train_unevenly}
LOOPS |= dict.fromkeys(("not-broadcast", "ensemble", "own-rate"), train_by_hand)
LOOPS |= dict.fromkeys(("head", "reduced-head", "sharded-head"), train_with_a_head)

if __name__ == "__main__":
    importlib.import_module("torch._dynamo")
    for number, case in enumerate(sys.argv[1].split(",")):
        for rank in range(2):
            if not os.fork():
                os.environ |= {"RANK": str(2 * number + rank), "GLOO_SOCKET_IFNAME": "lo"}
                dist.init_process_group("gloo", f"file://{os.getcwd()}/{case}", rank=rank, world_size=2)
                LOOPS.get(case, train)(case, rank)
                atexit._run_exitfuncs()
                os._exit(0)
        assert os.wait()[1] == os.wait()[1] == 0, case
