"""The interface between the training loop and an engine, and the engine for plain torch DDP."""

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
    """Every rank must call every method."""

    scheduler: LambdaLR

    def step(self, batches: Sequence[Batch], loss_fn: Loss) -> tuple[float, float]:
        """Makes one optimizer step. Returns this rank's mean loss, and the gradient norm before clipping."""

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
        # DDP rebuilds its gradient buckets after its first step, unless it looks for unused parameters. With more
        # than two ranks the buckets decide the order of the sum, so a resumed run would differ in the last bit.
        self.ddp = DistributedDataParallel(model, find_unused_parameters=ranks.world_size > 2)
        self.optimizer, self.scheduler = optimizer_and_scheduler(model, settings)

    def step(self, batches: Sequence[Batch], loss_fn: Loss) -> tuple[float, float]:
        losses = []
        for number, (inputs, targets) in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self.ddp.no_sync():
                loss = loss_fn(self.ddp(inputs), targets)
                (loss / len(batches)).backward()
            losses.append(loss.detach())
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).mean().item(), norm.item()

    def save(self, folder: Path) -> None:
        if self.ranks.is_main:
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
