"""Reads Keras's progress bar, whose own count is the step.

The bar is redrawn by time, so which steps it shows differs from run to run. Only two kinds of draw are the same in
every run, and only these give values: the run's first, and the last of each epoch. The others give the step, and their
loss under the name `running loss`, so that a NaN is seen at once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from farm.events import Event, Metrics
from farm.readers.records import eval_name
from farm.series.names import RUNNING_LOSS

# This many bars with no heading are enough to tell `fit(epochs=1)` from `evaluate`.
_MAX_UNDECIDED = 3


@dataclass
class _Bar:
    """One epoch of `fit`, or one call of `evaluate`."""

    total: int | None
    position: int
    latest: Metrics
    draws_at_end: int = 0

    def continues(self, position: int, total: int | None) -> bool:
        # The full bar may be drawn twice: after the last batch, and again after validation.
        return self.total in (None, total) and position >= self.position and self.draws_at_end < 2


def _has_validation(event: Metrics) -> bool:
    return any(name.startswith("val_") for name in event.values)


class KerasBar:
    """A bar is training if it follows a heading such as `Epoch 2/5`, or ends with `val_` metrics.

    `fit(epochs=1)` prints no heading. In a log that has neither sign, the longest bars are taken for training.
    """

    def __init__(self, from_step: int | None) -> None:
        self._done = from_step or 0
        """The step at the end of the latest finished epoch."""
        self._heading: int | None = None
        self._epoch: _Bar | None = None
        self._other: _Bar | None = None
        self._undecided: list[_Bar] = []
        self._longest = 0
        self._training_is_marked = self._has_drawn = False

    def heading(self, epoch: int) -> list[Event]:
        events = self._end_epoch()
        self._heading = epoch
        return events

    def read(self, event: Metrics, position: int, total: int | None, is_summary: bool) -> list[Event]:
        """`is_summary` is true for the one line that `verbose=2` prints for a whole bar."""
        events: list[Event] = []
        candidates = (self._epoch, self._other) if _has_validation(event) else (self._other, self._epoch)
        bar = next((each for each in candidates if each and each.continues(position, total)), None)
        if self._heading is not None:
            bar = self._begin_epoch(self._heading, _Bar(total, position, event), events)
        elif bar is None:
            events += self._end_other()
            bar = self._other = _Bar(total, position, event)
        bar.total, bar.position, bar.latest = total, position, event
        bar.draws_at_end += (position == total) * (1 + is_summary)
        is_over = bar.draws_at_end >= 2 or _has_validation(event)
        may_be_training = not self._training_is_marked and (total is None or total >= self._longest)
        if (bar is self._epoch or may_be_training) and not is_over:
            events.append(self._progress(event, position, total))
        if is_over:
            events += self._end_epoch() if bar is self._epoch else self._end_other()
        return events

    def _begin_epoch(self, number: int, bar: _Bar, events: list[Event]) -> _Bar:
        events += self._end_other()
        if not self._training_is_marked and number > 1 and bar.total:
            # The run was resumed with `initial_epoch`.
            self._done = (number - 1) * bar.total
        events += self._mark_training()
        self._epoch, self._heading = bar, None
        return bar

    def _progress(self, event: Metrics, position: int, total: int | None) -> Metrics:
        is_first, self._has_drawn = not self._has_drawn, True
        running = {RUNNING_LOSS: event.values["loss"]} if "loss" in event.values else {}
        values = event.values | running if is_first and position != total else running
        return replace(event, step=self._done + position, values=values)

    def _mark_training(self) -> list[Event]:
        self._training_is_marked = True
        undecided, self._undecided = self._undecided, []
        return [self._evaluation(bar) for bar in undecided]

    def _end_epoch(self) -> list[Event]:
        bar, self._epoch = self._epoch, None
        return [self._training(bar)] if bar and bar.draws_at_end else []

    def _end_other(self) -> list[Event]:
        bar, self._other = self._other, None
        if bar is None or not bar.draws_at_end:
            return []
        if _has_validation(bar.latest):
            return [*self._end_epoch(), *self._mark_training(), self._training(bar)]
        if self._training_is_marked:
            return [self._evaluation(bar)]
        self._undecided.append(bar)
        self._longest = max(self._longest, bar.position)
        return self._decide() if len(self._undecided) >= _MAX_UNDECIDED or self._done else []

    def _decide(self) -> list[Event]:
        undecided, self._undecided = self._undecided, []
        return [self._training(bar) if bar.position == self._longest else self._evaluation(bar) for bar in undecided]

    def _training(self, bar: _Bar) -> Metrics:
        self._done += bar.position
        self._has_drawn = True
        return replace(bar.latest, step=self._done)

    def _evaluation(self, bar: _Bar) -> Metrics:
        # A callback may evaluate before the epoch's last draw.
        step = self._done + (self._epoch.total or 0 if self._epoch else 0)
        return replace(bar.latest, step=step, values={eval_name(name): x for name, x in bar.latest.values.items()})

    def close(self) -> list[Event]:
        return self._end_epoch() + self._end_other() + self._decide()
