"""Repairs step numbers that are rounded or restart each epoch, and thins the copies that ranks print."""

from __future__ import annotations

from collections import Counter, deque

from farm.events import Event, Metrics, Notice
from farm.series.names import Kind, classify

_MAX_COPIES = 64
# Ranks on one pipe may be a few steps apart.
_SHORTEST_EPOCH = 4


class StepNumbers:
    def __init__(self, from_step: int | None) -> None:
        self._last = from_step or 0
        self._interval = 0
        self._epoch: float | None = None
        self._offset = self._in_epoch = self._epoch_began = 0
        self._pace = 1
        self._rounded_values: dict[str, float] = {}
        self._evaluating_at: int | None = None
        self.restarts = Restarts()

    def note(self, step: int) -> None:
        if step > self._last:
            self._interval, self._last = step - self._last, step

    def of_evaluation(self, step: int) -> int:
        """An evaluation that begins behind training and overtakes it is counting its own batches."""
        if step < self._last:
            self._evaluating_at = self._last
        return min(step, self._last) if self._evaluating_at == self._last else step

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
        renumbered: list[Event] = []
        for event in events:
            renumbered.append(event)
            if isinstance(event, Metrics) and event.step is not None:
                trains, epoch = _loss_in(event.values) is not None, event.values.get("epoch")
                if not trains:
                    event.step = self.restarts.place(event.step) if epoch is None else event.step + self._offset
                elif epoch is None:
                    event.step = self.restarts.follow(event.step, event.values, renumbered)
                else:
                    event.step = self.across_epochs(event.step, epoch)
        return renumbered


def _loss_in(values: dict[str, float]) -> float | None:
    return next((value for name, value in values.items() if classify(name)[0] is Kind.LOSS), None)


class Restarts:
    """Steps that start again, with no epoch printed.

    That is a new epoch, unless the loss is clearly back where it began: then the lines are another rank's or run's.
    """

    def __init__(self) -> None:
        self._offset = self._rises = 0
        self._first_step = self._before = self._step = -1
        self._first: dict[str, float] = {}
        self._latest: deque[dict[str, float]] = deque(maxlen=16)

    def follow(self, step: int, values: dict[str, float], notices: list[Event]) -> int:
        """For a record with a training loss."""
        if step > self._step:
            if not self._rises:
                self._first_step, self._first = step, values
            self._before, self._step = self._step, step
            self._latest.append(values)
            self._rises += 1
        elif step <= self._first_step and self._rises >= _SHORTEST_EPOCH and values.keys() == self._first.keys():
            first, loss = _loss_in(self._first) or 0.0, _loss_in(values) or 0.0
            if self._offset or not self._is_back(first, loss):
                self._offset += self._step + (step == 0) * (self._step - self._before)
                self._step, self._rises = step, 1
            elif loss != first:
                message = "the steps and the loss start again; of a step that came before, only `finite` judges more"
                notices.append(Notice(message=message))
        return self._offset + step

    def _is_back(self, first: float, loss: float) -> bool:
        latest = [_loss_in(each) or 0.0 for each in self._latest]
        bends = [abs(a - 2 * b + c) for a, b, c in zip(latest, latest[1:], latest[2:], strict=False)]
        fall = first - sum(latest[-3:]) / 3
        return loss == first or (fall > 2.5 * sum(bends) / len(bends) and abs(loss - first) < fall / 3)

    def place(self, step: int) -> int:
        """For any other record, which may count from the epoch's start or from the run's."""
        return self._offset + step if step <= 2 * self._step - min(self._before, self._step) else step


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
