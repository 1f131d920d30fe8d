"""Repairs step numbers that are rounded or restart each epoch, and thins the copies that ranks print."""

from __future__ import annotations

from collections import Counter

from farm.events import Event, Metrics
from farm.series.names import Kind, classify

_MAX_COPIES = 64


class StepNumbers:
    def __init__(self, from_step: int | None) -> None:
        self._last = from_step or 0
        self._interval = 0
        self._epoch: float | None = None
        self._offset = self._in_epoch = self._epoch_began = 0
        self._pace = 1
        self._rounded_values: dict[str, float] = {}

    def note(self, step: int) -> None:
        if step > self._last:
            self._interval, self._last = step - self._last, step

    def unrounded(self, shown: int, unit: int, values: dict[str, float]) -> int:
        """`step:1K` comes several times; the interval of the lines before says which step each is."""
        if values != self._rounded_values:
            self._rounded_values = values
            expected = self._last + self._interval
            fits = self._interval and abs(expected - shown) <= unit / 2
            self._last = expected if fits else max(shown, self._last + 1)
        return self._last

    def across_epochs(self, step: int, epoch: float) -> int:
        if self._epoch is None or epoch > self._epoch:
            # An epoch's summary may repeat its last step; but one line an epoch, always at the same step, restarts.
            restarts = step < self._in_epoch or step == self._in_epoch == self._epoch_began
            if self._epoch is not None and epoch % 1 == 0 and restarts:
                self._offset += self._in_epoch + (step == 0) * self._pace
            self._epoch, self._epoch_began, self._in_epoch = epoch, step, step
        elif epoch == self._epoch and step > self._in_epoch:
            self._pace, self._in_epoch = step - self._in_epoch, step
        return self._offset + step

    def renumber(self, events: list[Event]) -> list[Event]:
        """For the records of a file. Evaluation rows follow the training rows' count."""
        for event in events:
            if isinstance(event, Metrics) and event.step is not None and "epoch" in event.values:
                trains = any(classify(name)[0] is Kind.LOSS for name in event.values)
                event.step = (
                    self.across_epochs(event.step, event.values["epoch"]) if trains else event.step + self._offset
                )
        return events


class RankCopies:
    """Lines with no step and no rank. If each of the first comes R times, R ranks print them all.

    From then on every Rth copy counts, so that a rank's own repeats stay.
    """

    def __init__(self) -> None:
        self._ranks: int | None = None
        self._copies: Counter[str] = Counter()
        self._owed: list[tuple[int, Event]] = []

    def read(self, event: Metrics) -> list[Event]:
        if self._ranks == 1:
            return [event]
        key = repr(event.values)
        self._copies[key] += 1
        if self._ranks is not None:
            copy = self._copies[key]
            if copy == self._ranks or len(self._copies) > 4096:
                del self._copies[key]
            return [event] if copy == 1 else []
        if self._copies[key] > 1:
            self._owed.append((self._copies[key], event))
            return self.close() if self._copies[key] > _MAX_COPIES else []
        return [*self.close(), event] if len(self._copies) > 3 else [event]

    def close(self) -> list[Event]:
        if self._ranks is not None:
            return []
        first, second = [*self._copies.values(), 0, 0][:2]
        self._ranks = first if first == second > 1 else 1
        self._copies = Counter({key: count % self._ranks for key, count in self._copies.items()})
        return [event for copy, event in self._owed if (copy - 1) % self._ranks == 0]
