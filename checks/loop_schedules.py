"""The `loop` check's rules for the learning rate: a schedule must run at the pace that its length was chosen for.

A run may have several phases, or be a short trial of a long one. So a length that differs from the run's is no fault
by itself. It must match another count, such as that of the epochs, or have shown its effect on the rate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from farm.events.loop import Schedule
from farm.model.context import StageInfo
from farm.series.stream import Stream
from farm.util.text import plural

_FAST, _SLOW, _UNSTEPPED = "scheduler-too-fast", "scheduler-too-slow", "scheduler-not-stepped"
_FIRST, _STRAY, _OVERWRITTEN = "scheduler-before-optimizer", "scheduler-wrong-optimizer", "scheduler-overwritten"
_WARM_UP, _ZERO, _RECREATED, _METRIC = "warm-up-too-long", "zero-lr", "scheduler-recreated", "scheduler-given-metric"
SCHEDULE_CODES = (_FAST, _SLOW, _UNSTEPPED, _FIRST, _STRAY, _OVERWRITTEN, _WARM_UP, _ZERO, _RECREATED, _METRIC)
_ENDINGS = {
    "rises": "reaches its lowest value after {} and then rises again",
    "zero": "has run its course after {}",
    "faded": "is down to a thousandth after {}",
    "flat": "has run its course after {}",
}
# Rounding a run's length leaves a few updates beyond the end of its schedule.
_TAIL = 0.05
_MAX_SCHEDULES = 64


@dataclass
class Fault:
    code: str
    message: str
    update: int
    where: str = "learning rate"
    source: str = ""


def _near(one: float | None, other: float | None, share: float = 0.12) -> bool:
    return bool(one and other and abs(one - other) <= share * other)


class Schedules:
    def __init__(self, stage: StageInfo, stream: Stream, report: Callable[[Fault], None]) -> None:
        self._stage, self._stream, self._report = stage, stream, report
        self._latest: dict[int, Schedule] = {}
        self._keeps_up: dict[int, bool] = {}
        """Whether each scheduler's optimizer steps at every update, as a GAN's generator may not."""
        self._reported: set[str] = set()
        self._explained: set[int] = set()
        self._first_agreement: int | None = None
        self._counts_updates = self._has_finished = False
        self._rate = self._rise = 0.0
        self._zeros = self._even_rises = 0
        self._held = self._stair = 1
        """For how many updates the rate has been the same, and for how many the one before it was."""
        self._was_positive = False

    @property
    def examined(self) -> list[str]:
        return list(dict.fromkeys(each.kind for each in self._latest.values())) or ["the learning rate"]

    def note_schedule(self, event: Schedule) -> None:
        if event.rank or (event.number not in self._latest and len(self._latest) >= _MAX_SCHEDULES):
            return
        if (before := self._latest.get(event.number)) and event.updates > before.updates:
            self._keeps_up[event.number] = _near(event.update - before.update, event.updates - before.updates)
        self._latest[event.number] = event
        self._judge(event)

    def note_logged_step(self, step: int, _: float) -> None:
        """Learns whether the stage's `steps` are updates. The log may lag, so it must agree with the probe twice."""
        updates, clock = self._stream.updates, self._stream.clock
        if self._counts_updates or updates < 3:
            return
        if clock.basis == "probe" or abs(step - (self._stage.from_step or 0) - updates) <= 1:
            self._first_agreement = self._first_agreement or updates
            self._counts_updates = updates >= self._first_agreement + 2
        for event in self._latest.values() if self._counts_updates else ():
            self._judge(event)

    def note_rate(self, _: int, rate: float) -> None:
        rise, self._rate = rate - self._rate, rate
        if rise:
            self._even_rises = self._even_rises + 1 if rise > 0 and _near(rise, self._rise, 0.01) else 0
            self._rise, self._stair, self._held = rise, self._held, 0
        self._held += 1
        self._zeros = 0 if rate else self._zeros + 1
        self._was_positive |= rate > 0
        if self._zeros >= 3 and not self._reported & {_ZERO, _FAST, _SLOW, _UNSTEPPED}:
            self._judge_zeros(self._stream.updates)

    def _judge_zeros(self, updates: int) -> None:
        total = self._stage.steps if self._counts_updates else None
        left = total - (self._stage.from_step or 0) - updates if total else 0
        latest = max(self._latest.values(), key=lambda each: each.update, default=None)
        if self._was_positive and self._zeros + left >= _TAIL * (total or updates):
            since = (self._stage.from_step or 0) + updates - self._zeros + 1
            message = (
                f"the learning rate has been 0 since step {since}, so the updates from there on do nothing; size the "
                "schedule for the whole run, in the unit in which it is stepped"
            )
            self._say(Fault(_ZERO, message, updates, source=latest.made_at if latest else ""))
        # A warm-up from 0 stays there for an epoch if it goes by epochs, or while loss scaling skips steps.
        elif self._zeros == updates >= 10 and not latest and "probe/skipped" not in self._stream.series:
            message = f"the learning rate has been 0 for all {updates} updates, so nothing trains; set it above 0"
            self._say(Fault(_ZERO, message, updates))

    def finish(self) -> None:
        """For a run that came to its own end."""
        self._has_finished = True
        for event in self._latest.values():
            self._judge(event)
        updates = self._stream.updates
        has_only_risen = self._even_rises >= max(3, updates / self._stair - 3) and self._held <= self._stair
        if updates >= 10 and has_only_risen and not (self._stage.is_resumed or self._reported):
            message = (
                f"the learning rate was still warming up when the run ended after {updates} updates, at "
                f"{self._rate:.3g}; make the warm-up a small part of the run"
            ) + f", or step it after each update and not once in {self._stair}" * (self._stair > 1)
            self._say(Fault(_WARM_UP, message, updates, source=next((x.made_at for x in self._latest.values()), "")))

    def _say(self, fault: Fault) -> None:
        self._reported.add(fault.code)
        self._report(fault)

    def _judge(self, event: Schedule) -> None:
        if event.number in self._explained:
            return
        if _near(event.named_length, self._total(event), 0.02) or (
            event.names_epochs and event.named_length == event.epochs
        ):
            event = replace(event, length=event.named_length, ending="flat")
        # A schedule that runs at the wrong pace also ends or warms up at the wrong time, so one fault is enough.
        for rules in (self._wiring, self._too_fast, self._too_slow, self._unstepped, self._warm_up, self._order):
            for code, message in rules(event):
                self._explained |= {event.number} if code != _FIRST else set()
                blames_call = event.stepped_at and code in (_FAST, _SLOW, _FIRST, _METRIC)
                source = event.stepped_at[-1] if blames_call else event.made_at
                name = f"the {event.kind} scheduler" + f" from {event.made_at}" * bool(event.made_at)
                self._say(Fault(code, f"{name} {message}", max(event.update, self._now), event.kind, source))
                return

    @property
    def _now(self) -> int:
        return self._stream.updates

    def _total(self, event: Schedule) -> float | None:
        """How many updates the whole run has, if that is known."""
        if not self._keeps_up.get(event.number):
            return None
        steps = self._stage.steps
        if steps and self._counts_updates:
            return steps
        if self._has_finished and not self._stage.from_step and self._stage.kind == "train":
            return self._now
        if not (event.epochs and event.epoch_updates):
            return None
        # A limit on the steps may end the run before its last epoch.
        by_epochs = event.epochs * event.epoch_updates
        return min(by_epochs, steps) if steps and steps != event.epochs else by_epochs

    def _wiring(self, event: Schedule) -> Iterator[tuple[str, str]]:
        if event.neglected:
            said = f"is attached to another optimizer than {event.neglected}, which steps with no schedule"
            yield _STRAY, f"{said}; make the scheduler from the optimizer that it is for, and again if that is replaced"
        if event.given_metric:
            said = f"is given a metric{_at(event)}, which it takes for the number of the epoch"
            yield _METRIC, f"{said}; call its step() with no argument, as only ReduceLROnPlateau takes one"
        earlier = [
            each for each in self._latest.values() if each.made_at == event.made_at and each.update < event.update
        ]
        if len({each.update for each in earlier}) >= 2 and not any(each.position for each in (*earlier, event)):
            said = "is made anew again and again, so it never gets past its start"
            yield _RECREATED, f"{said}; make it once, before the loop"
        if event.overwritten:
            ours, used = event.overwritten
            said = f"sets the learning rate to {ours:.3g}, but it is overwritten with {used:.3g} before each update"
            yield _OVERWRITTEN, f"{said}; let one scheduler or one piece of code set the rate"

    def _too_fast(self, event: Schedule) -> Iterator[tuple[str, str]]:
        length, pace, total = event.length, 0 if event.given_position else event.pace or 0, self._total(event)
        stepped = f"is stepped{_at(event)}"
        if pace and length and _is_sized_in_epochs(event, self._stage.steps, total):
            effect = f"so the learning rate {_ending(event, pace)}"
            yield _FAST, f"{stepped} after every batch but is sized in epochs, {effect}; {_PER_EPOCH}"
        if pace and event.long_epochs and event.patience is not None and event.patience <= (event.epochs or 10):
            said = f"{stepped} after every batch, so {plural(event.patience + 1, 'noisy loss')} can cut the rate"
            yield _FAST, f"{said}; step it once an epoch, with the validation loss"
        if pace > 1 and self._is_stepped_too_often(event, pace, total):
            effect = f", so the learning rate {_ending(event, pace)}" if length else ""
            if event.for_each_process:
                said = f"is stepped {pace} times an update, once for each of Accelerate's processes{effect}"
                yield _FAST, f"{said}; multiply its length and its warm-up by the number of processes"
            often = (
                "after every micro-batch" if pace == event.passes and event.mid_update else f"{pace} times an update"
            )
            yield _FAST, f"{stepped} {often}{effect}; step it once, after the optimizer's step"
        # A cosine that is one epoch long is a well-known way to make cycles.
        is_cyclic = length == event.epoch_updates and length != event.epochs
        if (
            length
            and event.ending == "rises"
            and event.position > max(length + 1, (1 + _TAIL) * length)
            and not is_cyclic
        ):
            said = f"has been stepped{_at(event)} past its length of {length}, so the learning rate is rising again"
            yield _FAST, f"{said}; size it for the whole run, in the unit in which it is stepped"

    def _is_stepped_too_often(self, event: Schedule, pace: int, total: float | None) -> bool:
        if not self._keeps_up.get(event.number):
            return False
        # The stage's `steps` may count micro-batches, for which such a schedule would be right.
        beyond_batches = pace > event.passes or not event.mid_update
        run = total or (self._stage.steps if beyond_batches else None)
        if event.length and run and event.ending != "faded":
            return _near(event.length, run) or (len(event.stepped_at) > 1 and event.length < 0.9 * pace * run)
        return beyond_batches and not event.for_each_process and (len(event.stepped_at) > 1 or not event.length)

    def _too_slow(self, event: Schedule) -> Iterator[tuple[str, str]]:
        length, total = event.length, self._total(event)
        if not length or event.given_position or event.ending == "faded" or event.updates < 4:
            return
        sized = f"is sized for {plural(length, 'step')}"
        fits_updates = _near(length, total) and length != event.epochs
        if fits_updates and not (event.moved or event.rate_changed):
            said = f"{sized}, one for each update, but has not been stepped in {event.updates} updates"
            yield _SLOW if event.has_step_call else _UNSTEPPED, f"{said}; {_PER_UPDATE}"
        # A schedule that starts late has one long interval, and then keeps up.
        is_seldom = event.interval and event.interval > 1 and event.pace != 1
        if is_seldom and event.interval and event.updates > event.interval + 2:
            by_epoch = _near(event.interval, event.epoch_updates, 0.2)
            if fits_updates or (event.per_update and by_epoch and length >= 2 * (event.epochs or event.interval)):
                often = "once an epoch" if by_epoch else f"once in {event.interval} updates"
                yield _SLOW, f"{sized} but is stepped{_at(event)} only {often}, so it hardly moves; {_PER_UPDATE}"
        is_whole_run = total and not self._stage.is_resumed
        if is_whole_run and event.pace == 1 and event.passes > 1 and _near(length / event.passes, total, 0.05):
            said = f"{sized}, one for each micro-batch, but is stepped once for each update of {event.passes}"
            yield _SLOW, f"{said}, so it never ends; divide its length by the accumulation steps"

    def _unstepped(self, event: Schedule) -> Iterator[tuple[str, str]]:
        if event.moved or event.rate_changed or event.kind == "SWALR":
            return
        epoch = event.epoch_updates
        if event.has_step_call:
            # The call may be for a later part of the run, or for an evaluation that is not yet due.
            is_overdue = self._has_finished and event.patience is None and epoch and event.updates >= 2 * epoch
        elif epoch or event.long_epochs:
            is_overdue = self._has_finished or (epoch and event.updates > epoch + 1)
        else:
            is_overdue = event.updates >= 4
        if is_overdue:
            said = f"has never been stepped in {event.updates} updates, so the learning rate stays the same"
            yield _UNSTEPPED, f"{said}; call its step() after each update or each epoch"

    def _warm_up(self, event: Schedule) -> Iterator[tuple[str, str]]:
        if not event.warm_up or event.position >= event.warm_up or self._stage.is_resumed:
            return
        said, advice = f"warms up for {plural(event.warm_up, 'step')}", "make the warm-up a small part of the run"
        if event.length and event.warm_up >= event.length:
            yield _WARM_UP, f"{said} of its {event.length}, so the learning rate never reaches its peak; {advice}"
        is_by_epoch = event.pace == 0 and _near(event.interval, event.epoch_updates, 0.2)
        pace = 1 / event.interval if is_by_epoch and event.interval else event.pace
        total = self._total(event)
        if pace and total and not event.given_position and event.warm_up > total * pace:
            run = plural(math.ceil(total * pace), "step")
            if is_by_epoch:
                advice = "step it after each update, or size it in epochs"
            yield _WARM_UP, f"{said}, but the run gives it only {run}, so the rate never reaches its peak; {advice}"

    def _order(self, event: Schedule) -> Iterator[tuple[str, str]]:
        if event.stepped_first and not event.given_position and event.pace in (0, 1):
            said = f"is stepped{_at(event)} before the optimizer, so the schedule's first rate is skipped"
            yield _FIRST, f"{said}; call its step() after the optimizer's"


_PER_EPOCH = "step it once an epoch, or size it in updates"
_PER_UPDATE = "step it after each optimizer step"


def _at(event: Schedule) -> str:
    lines = list(filter(None, event.stepped_at))
    return f" at {' and '.join(lines[:2])}" if lines else ""


def _ending(event: Schedule, pace: int) -> str:
    return _ENDINGS[event.ending].format(plural(math.ceil((event.length or 0) / pace), "update"))


def _is_sized_in_epochs(event: Schedule, steps: int | None, total: float | None) -> bool:
    """For a scheduler that is stepped at every update."""
    length, epochs, epoch = event.length or 0, event.epochs, event.epoch_updates
    if event.ending == "faded":
        return bool(total and event.long_epochs and length <= total / 2)
    if steps and steps != epochs and length >= 0.6 * steps:
        return False
    # The last milestone may come early, while a decay spans all the epochs but those of a warm-up.
    least = 1 / 3 if event.kind == "MultiStepLR" else 0.75
    if epochs and (event.long_epochs or (total and total >= 2 * epochs)) and least * epochs <= length <= epochs:
        # A scheduler that is made anew for each epoch may happen to be as long as the epochs are many.
        return length != epoch or length == epochs
    return bool(epoch and epoch >= 3 and length != epoch and _near(length * epoch, steps, 0.02))
