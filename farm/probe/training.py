"""One process's training, as torch's and DeepSpeed's hooks tell of it."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import channel
from . import tensors
from .fingerprints import Fingerprints
from .guard import send
from .parameters import Group, ParameterWatch
from .start import offer_stacks

_PAGE = os.sysconf("SC_PAGE_SIZE")
_EARLY_UPDATES = 12
_REPLICA_INTERVAL, _REPLICA_ENTRIES = 10, 256
_MAX_BACKWARDS = 4096


@dataclass
class Model:
    named: dict[str, Any]
    sharded: bool = False
    replicas: str = ""
    """Names the ranks that a wrapper keeps equal."""
    replicated: set[int] = field(default_factory=set)
    """The ids of the parameters that it does so for."""
    by_hooks: bool = False
    master_weights: bool = False


@dataclass
class Update:
    groups: list[Group]
    optimizers: list[Any]
    held: set[int]
    norms: list[Any] = field(default_factory=list)
    loss_scale: Any = None
    skipped: Any = False


def world_size() -> int:
    return (
        torch.distributed.get_world_size()
        if torch.distributed.is_available() and torch.distributed.is_initialized()
        else 1
    )


class Training:
    def __init__(self) -> None:
        self.fingerprints = Fingerprints()
        self.inside_engine = 0
        """While above 0, an engine's own hooks speak and torch's keep quiet."""
        self.model: Model | None = None
        self.updates = self.backwards = self.cleared = 0
        self._watch: ParameterWatch | None = None
        self._losses: list[Any] = []
        self._finished_at: float | None = None
        self.step_seconds = 0.0
        self._statm: int | None = None
        self._replicated: list[tuple[str, list[Any]]] = []
        self._latest: Update | None = None
        self._reported = 0

    @property
    def sampled(self) -> bool:
        """Whether the coming update is one at which the probe may wait for the device."""
        coming = self.updates + 1
        return coming <= _EARLY_UPDATES or coming % (8 if coming <= 64 else 64) == 0

    def note_backward(self, loss: Any) -> None:
        if not self.backwards and not self.updates:
            offer_stacks()
        self.backwards += 1
        if loss is not None and len(self._losses) < _MAX_BACKWARDS:
            self._losses.append(loss)
        if self.backwards >= 64 and self.backwards.bit_length() > (self.backwards - 1).bit_length():
            self.tell_unstepped()

    def tell_unstepped(self) -> None:
        send("Unstepped", update=self.updates, backwards=self.backwards, cleared=self.cleared)

    def meet(self, model: Model) -> None:
        self.model = model
        self._watch = ParameterWatch(model.named, model.by_hooks, model.master_weights)
        if world_size() > 1 and not model.sharded:
            kept = [(n, p) for n, p in self._watch.named.items() if not model.replicas or id(p) in model.replicated]
            size = len(kept) // _REPLICA_ENTRIES + 1
            self._replicated = [(kept[i][0], [p for _, p in kept[i : i + size]]) for i in range(0, len(kept), size)]
            self._tell_replica()

    def before_step(self, update: Update, leads: bool) -> None:
        assert self._watch is not None
        self._watch.see_gradients(update.groups, self.sampled)
        if leads:
            lr = max((group.lr for group in update.groups), default=0.0)
            self.fingerprints.before_update(
                self.updates, self._watch.named.values(), update.optimizers, lr, world_size()
            )

    def after_step(self, update: Update, leads: bool) -> None:
        """Only the steps of the optimizer that `leads` count as updates."""
        watch, sampled = self._watch, self.sampled
        assert watch is not None
        lr = max((group.lr for group in update.groups), default=0.0)
        # A fused optimizer says on the device whether it skipped, and that is read only at sampled steps.
        learned = not (float(update.skipped) if sampled else update.skipped is True)
        if leads:
            watch.learning_updates += learned and lr > 0
        if sampled and learned and not watch.done:
            watch.after_step(update.groups)
        if leads:
            self.updates += 1
            self._latest = update
            self._tell_metrics(update, lr)
            if sampled and self._reported >= 0:
                self._tell_parameters(update)
            if self._replicated and (self.updates <= 4 or self.updates % _REPLICA_INTERVAL == 0):
                self._tell_replica()
            self.fingerprints.after_update(self.updates)
        self._losses, self.backwards, self.cleared = [], 0, 0

    def _tell_metrics(self, update: Update, lr: float) -> None:
        now = time.monotonic()
        values = {"lr": lr, "backwards": float(self.backwards), "host_memory": self._host_memory()}
        if self._finished_at is not None:
            values["step_time"] = self.step_seconds = now - self._finished_at
        self._finished_at = now
        if torch.cuda.is_initialized():
            values["gpu_memory"] = float(torch.cuda.memory_allocated())
        event = {"type": "Metrics", "source": "probe", "step": self.updates, "rank": channel.rank(), "time": now}
        losses, norms, scaled = len(self._losses), len(update.norms), update.loss_scale is not None

        def tell(numbers: list[float]) -> None:
            if losses:
                values["loss"] = sum(numbers[:losses])
            if norms:
                values["grad_norm"] = tensors.root_sum_of_squares(numbers[losses : losses + norms])
            if scaled:
                values["loss_scale"], values["skipped"] = numbers[-2], float(numbers[-1] > 0)
            channel.send({**event, "values": values})

        tensors.later([*self._losses, *update.norms, *((update.loss_scale, update.skipped) if scaled else ())], tell)

    def _host_memory(self) -> float:
        """Without mapped files, which grow as a dataset is read."""
        if self._statm is None:
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        _, resident, shared, _ = os.pread(self._statm, 128, 0).split(None, 3)
        return float((int(resident) - int(shared)) * _PAGE)

    def _tell_parameters(self, update: Update) -> None:
        assert self._watch is not None and self.model is not None
        states = (
            entry for optimizer in update.optimizers for entry in optimizer.state.values() if isinstance(entry, dict)
        )
        moments = (
            value for entry in states for name, value in entry.items() if name != "step" and torch.is_tensor(value)
        )
        dtypes = {
            what: sorted({str(each.dtype).replace("torch.", "") for each in listed})
            for what, listed in (("parameters", self._watch.named.values()), ("optimizer state", moments))
        }
        report = self._watch.report(update.held)
        send("Parameters", update=self.updates, world=world_size(), sharded=self.model.sharded, dtypes=dtypes, **report)
        self._reported = -1 if self._watch.done and self._watch.learning_updates else self.updates

    def _tell_replica(self) -> None:
        assert self.model is not None
        entries, fields = (
            self._replicated,
            {"update": self.updates, "group": self.model.replicas, "world": world_size()},
        )
        sums = [sum(tensors.checksum(each) for each in parameters) for _, parameters in entries]
        tensors.later(
            sums, lambda found: send("Replica", checksums={e[0]: int(n) for e, n in zip(entries, found)}, **fields)
        )

    def at_exit(self, has_optimizer: bool) -> None:
        tensors.flush(wait=True)
        if self.backwards and has_optimizer:
            self.tell_unstepped()
        if self._latest and self._watch:
            parameters = self._watch.named.values()
            self.fingerprints.before_update(self.updates, parameters, self._latest.optimizers, None, world_size())
        if self._latest and self._watch and 0 <= self._reported < self.updates:
            self._watch.after_step(self._latest.groups)
            self._tell_parameters(self._latest)


TRAINING = Training()
