"""Reads a sample of the gradients at each of the loop's calls, for a few steps at a time, and feeds the ledger."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from .. import loop_calls, manual_updates, module_calls, sources, tensors, transfers
from ..dataflow import Dataflow
from ..hooks import Hook, send
from ..topics import Topic
from ..training import Update, tracker
from . import _handover, _optimizers
from ._ledger import Clip, Ledger, Pass, Readings, Stepper
from ._optimizers import is_flat, origin_of, origins, parameters_of, spread

_HOOK = Hook("gradient ledger", "loop")
_SAMPLE, _WEIGHTS, _MAX_OPTIMIZERS = 48, 8, 8
# A spell of watching covers this many steps of each optimizer, unless one of the two limits ends it.
_STEPS, _MAX_STEPS, _MAX_PASSES = 6, 64, 2048
# There is another spell for each of a few late optimizers, and each time that the run has grown eightfold.
# Those that only look again are shorter, and read fewer gradients.
_LATE_OPTIMIZERS, _SECOND_SPELL = 4, 32
_LATER_STEPS, _LATER_SAMPLE = 4, 8
_ENGINE = "an engine or a framework's own optimizer handles the gradients"


@dataclass(eq=False)
class _Optimizer:
    stepper: Stepper
    sample: list[Any] = field(default_factory=list)
    steps: int = 0
    examined: int = 0
    """Its steps in this spell, or in the latest."""


class _GradientWatch:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._ledger: Ledger | None = None
        self._handover = _handover.Handover()
        self._steps = self._passes = self._late_optimizers = 0
        self._steps_wanted, self._sample_size = _STEPS, _SAMPLE
        self._next_spell = _SECOND_SPELL
        self._in_step = self._scale_was_read = False
        self._scaler: Any = None
        self._has_just_scaled = False
        self._scaled_losses = 0
        self._flat: set[int] = set()
        self._by_stack: dict[int, dict[str, Any]] = {}
        self._single_step: tuple[Any, str] | None = None
        """A parameter of the last optimizer and the line that made it, if it has taken one step and has state."""
        self._scalers: dict[int, Any] = {}
        self._listeners: list[tuple[Topic, Callable[..., None]]] = [
            (loop_calls.BACKWARD, self._before_backward),
            (loop_calls.BACKWARD_DONE, self._after_backward),
            (loop_calls.ZERO_GRAD, self._on_zero_grad),
            (loop_calls.CLIP, self._on_clip),
            (loop_calls.CLIP_DONE, self._after_clip),
            (loop_calls.SCALE, self._on_scale),
            (loop_calls.GET_SCALE, self._on_get_scale),
            (loop_calls.UNSCALE, self._on_unscale),
            (loop_calls.SCALER_STEP, self._on_scaler_step),
            (loop_calls.STEP, self._before_step),
        ]

    def begin_spell(self, steps: int = _STEPS, sample: int = _SAMPLE) -> None:
        self._steps_wanted, self._sample_size = steps, sample
        self._ledger, self._handover, self._steps, self._passes = Ledger(), _handover.Handover(), 0, 0
        self._in_step, self._has_just_scaled, self._scaled_losses = False, False, 0
        for each in self._optimizers.values():
            each.examined = 0
        for topic, listener in self._listeners:
            topic.subscribe(_HOOK, listener)

    def _end_spell(self) -> None:
        self._ledger = self._scaler = self._single_step = None
        self._scalers, self._flat = {}, set()
        for each in self._optimizers.values():
            each.sample, each.stepper.clips, each.stepper.doubtful_clip = [], [], None
        for topic, listener in self._listeners:
            topic.unsubscribe(listener)

    def _give_up(self, reason: str) -> None:
        self._end_spell()
        loop_calls.STEP_DONE.unsubscribe(self.after_step)
        send("StepsUnseen", reason=reason)

    def _record_of(self, optimizer: Any) -> _Optimizer:
        record = self._optimizers.get(optimizer)
        if record is None:
            record = self._optimizers[optimizer] = _Optimizer(Stepper(origin_of(optimizer).number))
        return record

    def _sample(self) -> list[Any]:
        parameters: dict[int, Any] = {}
        for optimizer in list(origins)[-_MAX_OPTIMIZERS:]:
            record = self._record_of(optimizer)
            size = min(self._sample_size, sum(len(group["params"]) for group in optimizer.param_groups))
            if len(record.sample) < size:
                # A GAN may freeze one model while it trains the other, so a sample never shrinks.
                known = set(map(id, record.sample))
                wanted = [x for x in parameters_of(optimizer) if _handover.source_of(x).requires_grad or id(x) in known]
                record.sample = spread(wanted, self._sample_size)
                record.stepper.keys = list(map(id, record.sample))
                self._flat.update(id(each) for each in record.sample if is_flat(each))
            parameters.update(zip(record.stepper.keys, record.sample))
        return list(parameters.values())

    def _read(
        self, use: Callable[[Ledger, Readings, list[float]], None], *others: Any, settle: bool = True, used: bool = True
    ) -> None:
        """Calls `use` with the gradients as they are now, and with `others` as numbers, once a GPU has them.

        `used` is false around a backward pass and after a step, where a master's gradient is an old one.
        """
        ledger, handover, sample = self._ledger, self._handover, self._sample()
        assert ledger is not None
        present, copies = _handover.gradients_of(sample)
        tensor_ids = {key: id(gradient) for key, gradient in present.items()}
        keys, copied, flat = list(map(id, sample)), list(copies), self._flat

        def deliver(numbers: list[float]) -> None:
            found = [norm if math.isfinite(norm) else math.inf for norm in numbers[: len(tensor_ids) + len(copied)]]
            norms = dict(zip(tensor_ids, found))
            readings = {key: (norms.get(key, 0.0), tensor_ids.get(key, 0)) for key in keys}
            readings = handover.merge(readings, dict(zip(copied, found[len(norms) :])), used)
            if settle:
                ledger.settle(readings, flat)
            use(ledger, readings, numbers[len(found) :])

        transfers.read_later(_HOOK, [*_handover.norms([*present.values(), *copies.values()]), *others], deliver)

    @property
    def _can_read(self) -> bool:
        """The closure of L-BFGS runs many times inside one step, and only its first run is followed."""
        return self._ledger is not None and not self._in_step and module_calls.is_plain_call()

    def _before_backward(self, roots: Any, loss: Any) -> None:
        if _is_an_engines():
            return self._give_up(_ENGINE)
        self._passes += 1
        if self._passes > (_MAX_PASSES if origins else 64):
            return self._end_spell()
        if not self._can_read or not origins:
            return None
        stack = _stack()
        if stack not in self._by_stack:
            reaches_input = not all(isinstance(each, torch.nn.Parameter) for each in manual_updates.leaves_of(roots))
            self._by_stack[stack] = {"useful": reaches_input, "examined": sources.mentions(r"\.grad\b")}
            self._by_stack[stack]["flow"] = Dataflow(roots) if len(origins) > 1 else None
        is_unscaled = self._scaler is not None and not self._scaled_losses and loss is not None
        scaled = True if self._has_just_scaled else False if is_unscaled else None
        new = Pass(sources.user_line(), stack, scaled, **self._by_stack[stack])
        scale = self._scaler._scale if scaled else 1.0
        self._has_just_scaled = self._scale_was_read = False
        self._scaled_losses = max(self._scaled_losses - 1, 0)
        weights = spread([each for each in self._sample() if id(each) not in self._flat], _WEIGHTS)
        new.examined |= not weights

        def begin(ledger: Ledger, _: Readings, numbers: list[float]) -> None:
            new.scale = numbers[0]
            ledger.begin_pass(new, numbers[1:])

        return self._read(begin, scale, *(tensors.checksum(each) for each in weights if _is_dense(each)), used=False)

    def _after_backward(self) -> None:
        handover = self._handover

        def end(ledger: Ledger, readings: Readings, _: list[float]) -> None:
            if not handover.done:
                ledger.end_pass(readings)
            elif self._ledger is ledger:
                self._give_up("hooks hand the gradients to the optimizer during the backward pass")

        if self._can_read and origins:
            self._read(end, settle=False, used=False)

    def _on_zero_grad(self, _: Any) -> None:
        if self._can_read and (ledger := self._ledger):
            line = sources.user_line()
            transfers.read_later(_HOOK, [], lambda _: ledger.note_zero_grad(line))

    def _on_clip(self, _: str, parameters: list[Any], limit: Any) -> None:
        if not self._can_read:
            return
        keys = set(map(id, parameters))
        holders = {
            origin.number for each, origin in origins.items() if not keys.isdisjoint(map(id, parameters_of(each)))
        }
        limit = float(limit) if isinstance(limit, (int, float)) else math.inf
        clip = Clip(sources.user_line(), limit, keys, holders, self._scale_was_read)
        steppers = [self._record_of(each).stepper for each in origins]
        handover, behind = self._handover, {id(x) for x in self._sample() if id(_handover.source_of(x)) in keys}

        def note(ledger: Ledger, *_: Any) -> None:
            # Clipping the model's gradients reaches only the masters that have yet to be given theirs.
            clip.keys = keys | (behind - handover.done)
            ledger.note_clip(clip, steppers)

        self._read(note)

    def _after_clip(self) -> None:
        """Without this reading, an edit by hand that follows the clipping would pass for its effect."""
        if self._can_read:
            self._read(lambda *_: None)

    def _on_scale(self, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled():
            self._scaler, self._has_just_scaled = scaler, True
            self._scaled_losses += len(outputs) if isinstance(outputs, (list, tuple)) else 1

    def _on_get_scale(self, _: Any) -> None:
        self._scale_was_read = True

    def _on_unscale(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled() and self._can_read:
            self._note_missing_update(scaler, optimizer, tried="UNSCALED")
            keys = set(map(id, parameters_of(optimizer)))
            self._read(lambda ledger, *_: ledger.note_unscale(keys))

    def _on_scaler_step(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._note_missing_update(scaler, optimizer, tried="STEPPED")
            line = sources.user_line()
            # Each of several optimizers may have a scaler of its own.
            if self._scalers.setdefault(id(optimizer), scaler) is not scaler:
                self._scalers[id(optimizer)] = scaler
                _send_misstep("scaler-replaced", source=line, nth_step=self._steps)

    def _note_missing_update(self, scaler: Any, optimizer: Any, tried: str) -> None:
        """torch is about to raise an error, which does not say which call is missing."""
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
        if getattr(state.get("stage"), "name", "") in (tried, "STEPPED") and tracker.updates and tracker.backwards:
            _send_misstep("scaler-not-updated", source=sources.user_line())

    def _before_step(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer is None or _is_an_engines():
            return self._give_up(_ENGINE)
        if not module_calls.is_plain_call():
            return self._give_up("the optimizer steps inside the backward pass")
        record, origin, line = self._record_of(optimizer), origin_of(optimizer), sources.user_line()
        about = {"update": tracker.updates + update.leads, "optimizer": origin.number, "optimizer_name": origin.name}
        about["nth_step"] = record.steps + 1
        if not record.steps and self._single_step is not None:
            parameter, made_at = self._single_step
            if made_at == origin.line and any(each is parameter for each in parameters_of(optimizer)):
                _send_misstep("optimizer-replaced", source=origin.line, nth_step=self._steps)
        unscales = getattr(optimizer, "grad_scale", None) is not None

        def judge(ledger: Ledger, *_: Any) -> None:
            treatment = ledger.treatment(record.stepper)
            for kind, fields in ledger.judge_step(record.stepper, line, unscales):
                kind = "model-not-cleared" if kind == "not-cleared" and update.stepped is not None else kind
                known = _optimizers.names_by_id()
                names = [known.get(key, "a parameter of no known model") for key in fields.pop("keys", ())]
                send("Misstep", kind=kind, names=list(dict.fromkeys(names)), **about, **fields)
            send("StepExamined", update=about["update"], **treatment)

        self._read(judge)
        self._in_step = True
        return None

    def after_step(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer is None:
            return
        record = self._record_of(optimizer)
        record.steps += 1
        if self._ledger is not None:
            self._finish_step(optimizer, record)
        elif tracker.updates >= self._next_spell:
            self._next_spell = 8 * tracker.updates
            self.begin_spell(_LATER_STEPS, _LATER_SAMPLE)
        elif record.steps == 1 and self._late_optimizers < _LATE_OPTIMIZERS:
            self._late_optimizers += 1
            self.begin_spell()

    def _finish_step(self, optimizer: Any, record: _Optimizer) -> None:
        self._in_step = False
        self._read(lambda ledger, readings, _: ledger.end_step(record.stepper, readings), settle=False, used=False)
        self._steps += 1
        record.examined += 1
        has_moments = any("exp_avg" in each or each.get("momentum_buffer") is not None for each in _state_of(optimizer))
        is_single = record.steps == 1 and has_moments and record.sample
        self._single_step = (record.sample[0], origin_of(optimizer).line) if is_single else None
        waiting = any(each.steps and each.examined < self._steps_wanted for each in self._optimizers.values())
        if self._steps >= (_MAX_STEPS if tracker.updates < _SECOND_SPELL else 2 * _STEPS) or not waiting:
            self._end_spell()


def _is_an_engines() -> bool:
    return tracker.model is not None and tracker.model.managed and tracker.model.masters is None


def _send_misstep(kind: str, **fields: Any) -> None:
    send("Misstep", kind=kind, update=tracker.updates + 1, **fields)


def _state_of(optimizer: Any) -> list[dict[str, Any]]:
    return [each for each in optimizer.state.values() if isinstance(each, dict)]


def _is_dense(parameter: Any) -> bool:
    return parameter.layout is torch.strided and not torch.nn.parameter.is_lazy(parameter) and not parameter.is_meta


def _stack() -> int:
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(lines))


def attach() -> None:
    _optimizers.attach()
    watch = _GradientWatch()
    watch.begin_spell()
    loop_calls.STEP_DONE.subscribe(_HOOK, watch.after_step)
