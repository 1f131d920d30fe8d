"""Turns the backward passes and optimizer steps that adapters see into events."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import (
    fingerprints,
    loop_calls,
    manual_updates,
    module_calls,
    opposed,
    parameters,
    replicas,
    sources,
    tensors,
    transfers,
)
from .hooks import Hook, failure_listeners, lost, send
from .masters import Masters, gradient_of
from .models import Model
from .parameters import Group, ParameterWatch
from .stage import enable_stack_dumps

LOSS = Hook("loss", "loss")
NORM = Hook("gradient norm", "grad_norm")
MODEL = Hook("model discovery", "parameters", "replicas", "fingerprints")
_METRICS = Hook("step metrics", "steps", "loss", "grad_norm", "backwards", "memory")
_MEMORY = Hook("memory", "memory")

_PAGE = os.sysconf("SC_PAGE_SIZE")
_EARLY_UPDATES = 12
_MAX_LOSSES = 4096


@dataclass
class Update:
    """One step of one optimizer."""

    groups: list[Group]
    optimizers: list[Any]
    held: set[int]
    """The ids of the parameters that any of the process's `optimizers` holds."""
    leads: bool
    """True for the optimizer whose steps are counted as updates."""
    norms: list[Any] | None = None
    loss_scale: Any = None
    skipped: Any = False
    optimizer: Any = None
    """The optimizer that steps, if it is one of torch's."""
    stepped: list[Any] | None = None
    """The tensors that it holds, if their gradients are not the `.grad` of the groups' parameters."""

    @property
    def lr(self) -> float:
        return max((group.lr for group in self.groups), default=0.0)

    def see_through(self, masters: Masters, may_have_changed: bool) -> None:
        """Puts the model's parameters in place of the master weights that the optimizer holds."""
        if may_have_changed:
            masters.pair(self.optimizers)
        self.stepped, self.held = [each for group in self.groups for each in group.parameters], masters.held
        self.groups = [Group(masters.in_model(each.parameters), each.lr, each.adaptive) for each in self.groups]

    def gradient_norm(self) -> Any:
        if self.stepped is not None:
            return tensors.norm([each for each in map(gradient_of, self.stepped) if each is not None])
        return tensors.norm([p.grad for group in self.groups for p in group.parameters if p.grad is not None])


class TrainingTracker:
    def __init__(self) -> None:
        self.fingerprints = fingerprints.Fingerprints()
        # Above 0 during a call to an engine such as DeepSpeed's. Its adapter reports then, and torch's does not.
        self.inside_engine = 0
        self.model: Model | None = None
        self.has_optimizer = False
        self._manual_updates = manual_updates.ManualUpdates()
        self.updates = self.backwards = self._discarded = self._most_backwards = 0
        self.step_seconds = 0.0
        self._watch: ParameterWatch
        self._opposed = opposed.OpposedWatch()
        self._losses: list[Any] = []
        self._finished_at: float | None = None
        self._statm: int | None = None
        self._latest: Update | None = None
        self._reported_on_training = self._scales_loss = False
        failure_listeners.append(self._withdraw_parameters)

    @property
    def sampled(self) -> bool:
        """True if the probe takes a closer look at the coming update."""
        coming = self.updates + 1
        return coming <= _EARLY_UPDATES or coming % (8 if coming <= 64 else 64) == 0

    @property
    def reached(self) -> set[int]:
        """Before the first update, the ids of the tensors that the first backward passes gave gradients to."""
        return self._manual_updates.reached

    def note_loss_scaling(self) -> None:
        """The script may log an overflow before a GPU has given up that update's scale."""
        if not self._scales_loss:
            self._scales_loss = True
            send("LossScaling")

    def note_backward(self, loss: Any, roots: Any = None) -> None:
        if not self.backwards and not self.updates:
            enable_stack_dumps()
        loop_calls.BACKWARD.publish(roots, loss)
        self.backwards += 1
        if loss is not None and len(self._losses) < _MAX_LOSSES:
            self._losses.append(loss)
        if self.updates and self.backwards == 1:
            parameters.HOOK.run(lambda: self._watch.idle_parts.see_backward(roots))
        # The first pass may clamp or initialise weights. Once there are updates, a few passes are only accumulation.
        if self.backwards in ((max(12, self._most_backwards + 1),) if self.updates else (1, 2)):
            manual_updates.HOOK.run(self._manual_updates.take_sample, roots)
        is_many = self.backwards >= (64 if self.has_optimizer else 32) and self.backwards > self._most_backwards
        if is_many and math.log2(self.backwards).is_integer():
            self._send_unstepped()

    def note_discarded_gradients(self) -> None:
        self._discarded += 1
        if self._discarded in (3, 20) and self.backwards > self._most_backwards:
            self._send_unstepped()

    def note_save(self, labels: list[int]) -> None:
        if self.updates and labels and "steps" not in lost:
            send("Saved", update=self.updates, labels=labels)
        fingerprints.HOOK.run(self.fingerprints.note_save, self.updates, labels)

    def _send_unstepped(self) -> None:
        moved = manual_updates.HOOK.run(self._manual_updates.seen, self.has_optimizer)
        if "backwards" not in lost:
            losses = LOSS.run(lambda: list(map(float, self._losses))) if moved and not self.updates else None
            fields = {"update": self.updates, "backwards": self.backwards, "cleared": self._discarded}
            fields["reads_gradients"] = sources.mentions(r"\.grad\b")
            send("Unstepped", moved=moved, unmoved=self._manual_updates.unmoved, losses=losses, **fields)
            self._reported_on_training = True
            self._withdraw_parameters()

    def _withdraw_parameters(self) -> None:
        """A stage is judged on its last `Parameters`, and `Unstepped` with none means that it never stepped."""
        if "parameters" in lost and self._reported_on_training:
            self._reported_on_training = False
            send("Parameters", update=self.updates)

    def watch_model(self, find_model: Callable[..., Model], *args: Any) -> None:
        model = self.model = MODEL.run(find_model, *args)
        self._watch = parameters.HOOK.run(ParameterWatch, model)
        replicas.HOOK.run(replicas.after_update, model, self.updates)

    def before_step(self, update: Update) -> None:
        loop_calls.STEP.publish(update)
        parameters.HOOK.run(lambda: self._watch.see_gradients(update.groups, self.sampled))
        if update.leads:
            # Master weights reach the model some time after the step, and at the latest for the next forward pass.
            if update.stepped is not None and self.updates:
                replicas.HOOK.run(replicas.after_update, self.model, self.updates, update.lr)
            fingerprints.HOOK.run(
                self.fingerprints.before_update, self.updates, self.model, update.optimizers, update.lr
            )

    def after_step(self, update: Update) -> None:
        sampled = self.sampled
        self.updates += update.leads
        loop_calls.STEP_DONE.publish(update)
        if self.updates == _EARLY_UPDATES:
            module_calls.HOOK.run(module_calls.watch_outermost_only)
        if update.leads:
            self._latest = update
            _METRICS.run(self._send_metrics, update)
        parameters.HOOK.run(self._watch_parameters, update, sampled)
        opposed.HOOK.run(self._opposed.after_step, update.groups, len(update.optimizers), self.backwards)
        if update.leads:
            if update.stepped is None:
                replicas.HOOK.run(replicas.after_update, self.model, self.updates, update.lr)
            fingerprints.HOOK.run(self.fingerprints.after_update, self.updates, self.backwards)
        # Most faults show in the early updates, and a job that is killed would take their readings with it.
        transfers.flush(wait=self.updates <= _EARLY_UPDATES)
        self._most_backwards = max(self._most_backwards, self.backwards)
        self._losses, self.backwards, self._discarded = [], 0, 0
        self._manual_updates.forget()

    def _send_metrics(self, update: Update) -> None:
        now, step = time.monotonic(), self.updates
        values = {"lr": update.lr} if "backwards" in lost else {"lr": update.lr, "backwards": float(self.backwards)}
        values.update(_MEMORY.run(self._memory) or {})
        if self._finished_at is not None:
            values["step_time"] = self.step_seconds = now - self._finished_at
        self._finished_at = now
        losses = [] if "loss" in lost else self._losses
        norms = [] if "grad_norm" in lost else update.norms or []
        scaling = [] if update.loss_scale is None else [update.loss_scale, update.skipped]

        def send_all(numbers: list[float]) -> None:
            if losses:
                values["loss"] = sum(numbers[: len(losses)])
            if norms:
                values["grad_norm"] = math.sqrt(sum(x * x for x in numbers[len(losses) : len(losses) + len(norms)]))
            if scaling:
                values["loss_scale"], values["skipped"] = numbers[-2], float(numbers[-1] > 0)
            send("Metrics", source="probe", step=step, time=now, values=values)

        transfers.send_later(_METRICS, [*losses, *norms, *scaling], send_all)

    def _memory(self) -> dict[str, float]:
        if self._statm is None:
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        _, resident, shared, _ = os.pread(self._statm, 128, 0).split(None, 3)
        # Mapped files are left out, because they grow as a dataset is read.
        memory = {"host_memory": float((int(resident) - int(shared)) * _PAGE)}
        if torch.cuda.is_initialized():
            first = next(iter(self.model.trainable.values()), None) if self.model else None
            device = first.device if first is not None and first.is_cuda else None
            # The peak is the script's own counter, so it is never reset. An earlier peak may then hide a leak.
            memory["gpu_memory"] = float(torch.cuda.max_memory_allocated(device))
            memory["gpu_memory_held"] = float(torch.cuda.memory_allocated(device))
        return memory

    def _watch_parameters(self, update: Update, sampled: bool) -> None:
        is_learning = update.leads and update.skipped is not True and update.lr > 0
        self._watch.learning_updates += is_learning
        if sampled and self._watch.reported_at < math.inf:
            self._watch.see_movement(update.groups, update.skipped, is_learning)
            if update.leads:
                self._report_parameters(update)

    def _report_parameters(self, update: Update) -> None:
        number = self.updates

        def report(_: Any) -> None:
            self._watch.send_report(number, update.optimizers, update.held)
            self._reported_on_training = True

        transfers.read_later(parameters.HOOK, [], report)

    def at_exit(self) -> None:
        transfers.flush(wait=True)
        if self.backwards >= (1 if self.has_optimizer else 64):
            self._send_unstepped()
        if latest := self._latest:
            fingerprints.HOOK.run(self.fingerprints.before_update, self.updates, self.model, latest.optimizers, None)
            if parameters.HOOK.on and self._watch.reported_at < self.updates:
                parameters.HOOK.run(self._watch.see_movement, latest.groups)
                parameters.HOOK.run(self._report_parameters, latest)
                transfers.flush(wait=True)


tracker = TrainingTracker()


def call_engine(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call of which the torch adapter reports nothing."""
    tracker.inside_engine += 1
    try:
        return original(*args, **kwargs)
    finally:
        tracker.inside_engine -= 1
