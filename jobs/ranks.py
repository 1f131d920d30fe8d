"""This process's device and its place among the ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.leads:
            print(text, flush=True)

    def mean(self, value: float) -> float:
        total = torch.tensor(value, device=self.device)
        dist.all_reduce(total)
        return total.item() / self.world_size

    def agree(self, wanted: bool) -> bool:
        """True on every rank if any rank wants it."""
        return self.mean(float(wanted)) > 0

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values


def limit_threads() -> None:
    """Torch would take every core in each process, and ranks and neighbouring jobs would fight over them."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def prepare_device() -> torch.device:
    """This rank's GPU where there is one, else the CPU, set up so that a run repeats bit for bit."""
    limit_threads()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise SystemExit(f"error: local rank {index} has no GPU of its own; {torch.cuda.device_count()} are visible")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Joins the launcher's process group. Without a launcher this process is a group of one, and takes no port."""
    device = prepare_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    # Not on an error: the other ranks may be inside a collective, and this one should exit at once.
    dist.destroy_process_group()
