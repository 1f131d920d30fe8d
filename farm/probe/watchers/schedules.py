"""Follows each learning rate scheduler: how fast it moves, and whether its rates reach the updates."""

from __future__ import annotations

import atexit
import re
import sys
import weakref
from dataclasses import asdict
from types import FrameType
from typing import Any

import torch

from .. import loop_calls, sources
from ..hooks import Hook, send
from ..training import Update, tracker
from ._epochs import epochs
from ._optimizers import origin_of, parameters_of
from ._schedule_shapes import parts_of, shape_of

_HOOK = Hook("schedules", "loop")
_EARLY = 8
_MAX_LIVE, _MAX_MADE = 8, 64
_SENT = (
    "number", "kind", "made_at", "stepped_at", "position", "updates", "pace", "interval", "moved", "given_position",
    "for_each_process", "rate_changed", "has_step_call", "stepped_first", "overwritten", "neglected", "given_metric",
    "mid_update",
)  # fmt: skip


class _Followed:
    def __init__(self, scheduler: Any, number: int) -> None:
        self.scheduler, self.number, self.kind = weakref.ref(scheduler), number, type(scheduler).__name__
        self.made_at = sources.user_line()
        self.stepped_at: list[str] = []
        self.shape: dict[str, Any] = {}
        self.updates = self.calls = self.passes = self.others_updates = 0
        self.position = _position_of(scheduler)
        self.moved = self.given_position = self.for_each_process = self.rate_changed = self.stepped_first = False
        self.has_step_call, self.given_metric, self.mid_update = True, False, False
        self._given: list[Any] = []
        self.pace: int | None = None
        self.interval: int | None = None
        self.overwritten: list[float] | None = None
        self.neglected = ""
        self._advance: float | None = None
        self._moved_at = self._calls_before_updates = self._ignored_changes = self._changes = 0
        self._used: list[float] | None = None
        self._set: list[float] | None = None
        self._was_obeyed = self._has_skipped = False

    @property
    def is_settled(self) -> bool:
        """True once its calls and its rates have nothing more to tell, so that only its position is followed."""
        return self._was_obeyed and self.calls > _EARLY

    def note_call(self, scheduler: Any) -> None:
        self.calls += 1
        self.moved = True
        self.mid_update |= tracker.backwards > 0
        if self.calls <= _EARLY:
            line = sources.user_line()
            self._calls_before_updates += not (self.updates or self._has_skipped)
            self.stepped_first |= self._calls_before_updates == 1 and self.calls == 2 and self.stepped_at == [line]
            self.stepped_at += [line] * (line not in self.stepped_at)
            self.for_each_process = _is_called_by("accelerate.scheduler")
        if not self._was_obeyed and (rates := _rates_of(scheduler.optimizer)) != self._used:
            self._set = rates

    def note_position(self, position: Any) -> None:
        """A loss that is taken for a position is a tensor, or a fraction that soon falls."""
        self.given_position = True
        if len(self._given) < 4:
            self._given.append(position if isinstance(position, float) and position % 1 else None)
            falls = len(self._given) > 1 and None not in self._given[-2:] and self._given[-1] < self._given[-2]
            self.given_metric |= falls or (torch.is_tensor(position) and position.is_floating_point())

    def note_skip(self, scheduler: Any) -> None:
        """A script may or may not step its scheduler after a step that loss scaling skipped."""
        self._has_skipped, self._advance, self.position = True, None, _position_of(scheduler)

    def note_update(self, scheduler: Any, optimizer: Any) -> bool:
        """Returns True if something has changed that the check should hear of at once."""
        position = _position_of(scheduler)
        advance, self.position = position - self.position, position
        before = self.pace, self.overwritten, self.interval
        if self.updates:
            self.pace = int(advance) if advance == self._advance and advance == int(advance) else None
            self._advance = advance
            if advance:
                self.moved, self.interval, self._moved_at = True, self.updates - self._moved_at, self.updates
        if not self._was_obeyed:
            self._note_rates(_rates_of(optimizer))
        self.updates += 1
        self.passes = tracker.backwards
        length = self.shape.get("length")
        has_just_ended = length is not None and position - advance <= length + 1 < position
        has_changed = before != (self.pace, self.overwritten, self.interval)
        self._changes += has_changed
        return has_just_ended or (has_changed and self._changes <= 4 * _EARLY)

    def _note_rates(self, rates: list[float]) -> None:
        if self._used is not None and self._set is not None:
            # A script that clamps or scales the rates still follows the schedule.
            self._was_obeyed = rates != self._used
            self._ignored_changes += not self._was_obeyed
            if self._ignored_changes == 2:
                self.overwritten = next(([ours, used] for ours, used in zip(self._set, rates) if ours != used), None)
        self.rate_changed |= self._used is not None and rates != self._used
        self._used, self._set = rates, None


class _ScheduleWatch:
    def __init__(self) -> None:
        self._followed: dict[int, _Followed] = {}
        self._made = 0
        self._unscheduled: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_scheduler(self, scheduler: Any) -> None:
        for each in (scheduler, *parts_of(scheduler)):
            self._followed.pop(id(each), None)
        self._followed = {key: each for key, each in self._followed.items() if each.scheduler() is not None}
        self._made += 1
        if len(self._followed) < _MAX_LIVE and self._made <= _MAX_MADE:
            self._followed[id(scheduler)] = _Followed(scheduler, self._made)
            self._unscheduled.clear()
        loop_calls.SCHEDULER.subscribe(_HOOK, self._on_call)
        if self._made == 1:
            loop_calls.STEP.subscribe(_HOOK, self._before_step)
            loop_calls.SCHEDULER_ARGUMENT.subscribe(_HOOK, self._on_argument)
            atexit.register(_HOOK.run, self._at_exit)

    def attach(self) -> None:
        epochs.attach()
        loop_calls.NEW_SCHEDULER.subscribe(_HOOK, self.note_scheduler)

    def _on_argument(self, scheduler: Any) -> None:
        if (followed := self._followed.get(id(scheduler))) and not _is_adaptive(scheduler):
            followed.note_position(vars(scheduler).get("last_epoch"))

    def _on_call(self, scheduler: Any) -> None:
        if followed := self._followed.get(id(scheduler)):
            followed.note_call(scheduler)
            if all(each.is_settled for each in self._followed.values()):
                loop_calls.SCHEDULER.unsubscribe(self._on_call)

    def _before_step(self, update: Update) -> None:
        if update.optimizer is None:
            return
        group, is_scheduled = update.optimizer.param_groups[0], False
        for followed in self._followed.values():
            scheduler = followed.scheduler()
            if scheduler is None:
                continue
            # A wrapper such as SAM or Lookahead shares its groups with the optimizer that steps.
            if scheduler.optimizer.param_groups[0] is group:
                is_scheduled = True
                if update.skipped is True:
                    followed.note_skip(scheduler)
                else:
                    self._note_update(followed, scheduler, update.optimizer)
        if not is_scheduled and update.optimizer not in self._unscheduled:
            self._look_for_stray_scheduler(update.optimizer)

    def _note_update(self, followed: _Followed, scheduler: Any, optimizer: Any) -> None:
        if not followed.updates:
            # By now a checkpoint has been loaded, which may have changed the shape.
            followed.shape = asdict(shape_of(scheduler))
            names = [re.escape(name) for name, value in sources.user_variables().items() if value is scheduler]
            followed.has_step_call = not names or sources.mentions(rf"(?i)({'|'.join(names)}|sched\w*)\]?\.step\b")
        followed.others_updates = 0
        is_news, count, epoch = followed.note_update(scheduler, optimizer), followed.updates, epochs.updates
        if is_news or count <= _EARLY or not count & (count - 1) or (epoch and count == int(epoch) + 3):
            self._send(followed, tracker.updates + 1)

    def _look_for_stray_scheduler(self, optimizer: Any) -> None:
        """An optimizer has no scheduler, while one is stepped for an optimizer that is idle or has another."""
        live = [(each, scheduler) for each in self._followed.values() if (scheduler := each.scheduler()) is not None]
        if not any(followed.calls for followed, _ in live):
            return
        own = set(map(id, parameters_of(optimizer)))
        may_be_stray = False
        for followed, scheduler in live:
            twins = [x for x, other in live if other.optimizer is scheduler.optimizer and x.kind == followed.kind]
            is_twin = len(twins) > 1 and twins[-1] is followed and all(each.shape == followed.shape for each in twins)
            shares_parameters = not own.isdisjoint(map(id, parameters_of(scheduler.optimizer)))
            if (is_twin or shares_parameters) and not followed.neglected:
                may_be_stray = may_be_stray or followed.others_updates < 4 * _EARLY
                followed.others_updates += 1
                is_idle = followed.others_updates >= (8 if followed.updates else 2)
                differs = _rates_of(optimizer)[0] != _rates_of(scheduler.optimizer)[0]
                is_still_stepped = _position_of(scheduler) > followed.position + bool(followed.updates)
                if all(each.calls for each in twins) if is_twin else is_idle and differs and is_still_stepped:
                    origin = origin_of(optimizer)
                    followed.neglected = f"the {origin.kind} optimizer" + f" from {origin.line}" * bool(origin.line)
                    self._send(followed, tracker.updates + 1)
        if not may_be_stray:
            self._unscheduled.add(optimizer)

    def _send(self, followed: _Followed, update: int) -> None:
        send(
            "Schedule",
            update=update,
            passes=max(followed.passes, 1),
            epochs=epochs.count,
            epoch_updates=epochs.updates,
            long_epochs=epochs.are_long,
            **followed.shape,
            **{name: getattr(followed, name) for name in _SENT},
        )

    def _at_exit(self) -> None:
        for followed in self._followed.values():
            if followed.updates:
                self._send(followed, tracker.updates)


def _is_adaptive(scheduler: Any) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def _position_of(scheduler: Any) -> float:
    """A ChainedScheduler has no position of its own."""
    own = vars(scheduler)
    position = own["last_epoch"] if "last_epoch" in own else next(map(_position_of, parts_of(scheduler)), 0)
    return position if isinstance(position, (int, float)) else 0


def _rates_of(optimizer: Any) -> list[float]:
    """A rate on the GPU cannot be read without waiting. It is given as NaN, which differs from every rate."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float("nan") if rate is None or getattr(rate, "is_cuda", False) else float(rate) for rate in rates]


def _is_called_by(module: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def attach() -> None:
    _ScheduleWatch().attach()
