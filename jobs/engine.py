"""What the training loop needs of an engine, and the plain torch one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from farm.jobs.ranks import Ranks
from farm.jobs.settings import MAX_GRAD_NORM, Settings
from farm.jobs.tasks import Batch

Loss = Callable[[Tensor, Tensor], Tensor]
STATE_FILE = "checkpoint.pt"


class Engine(Protocol):
    """Every rank calls every method."""

    scheduler: LambdaLR

    def step(self, batches: Sequence[Batch], loss_of: Loss) -> tuple[float, float]:
        """Makes one update from the micro-batches. Gives this rank's mean loss and the norm before clipping."""

    def save(self, folder: Path) -> None:
        """Writes the weights, the optimizer and the scheduler."""

    def load(self, folder: Path) -> None:
        """Restores all that `save` wrote, or fails."""


def optimizer_and_scheduler(model: nn.Module, settings: Settings) -> tuple[torch.optim.AdamW, LambdaLR]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr)
    return optimizer, LambdaLR(optimizer, settings.lr_factor)


class DdpEngine:
    def __init__(self, model: nn.Module, settings: Settings, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        # DDP lays its buckets out anew after its first step, unless it looks for unused parameters. Beyond two
        # ranks the layout decides the order of the sum, and a resumed run would differ in the last bit.
        self.replica = DistributedDataParallel(model, find_unused_parameters=ranks.world_size > 2)
        self.optimizer, self.scheduler = optimizer_and_scheduler(model, settings)

    def step(self, batches: Sequence[Batch], loss_of: Loss) -> tuple[float, float]:
        losses = []
        for number, (inputs, targets) in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self.replica.no_sync():
                loss = loss_of(self.replica(inputs), targets)
                (loss / len(batches)).backward()
            losses.append(loss.detach())
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).mean().item(), norm.item()

    def save(self, folder: Path) -> None:
        if self.ranks.leads:
            state = {
                "model": self.model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self.scheduler.state_dict(),
            }
            torch.save(state, folder / STATE_FILE)

    def load(self, folder: Path) -> None:
        state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
