"""Sets up this process's device, and its communication with the other ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print_once(self, text: str) -> None:
        if self.is_main:
            print(text, flush=True)

    def mean(self, value: float) -> float:
        total = torch.tensor(value, device=self.device)
        dist.all_reduce(total)
        return total.item() / self.world_size

    def any(self, flag: bool) -> bool:
        """Returns True on every rank if it was given True on any rank."""
        return self.mean(float(flag)) > 0

    def gather(self, value: str) -> list[str]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values


def limit_threads() -> None:
    """Torch would take every core in each process, and ranks and neighbouring jobs would fight over them."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def prepare_device() -> torch.device:
    """Returns this rank's GPU, or the CPU if there is none, set up for deterministic results."""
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
def process_group() -> Iterator[Ranks]:
    """Joins the launcher's process group. Without a launcher this process is a group of one, and takes no port."""
    device = prepare_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    yield Ranks(dist.get_rank(), dist.get_world_size(), device)
    # This is skipped on an error, since the other ranks may be inside a collective and this one must exit at once.
    dist.destroy_process_group()
