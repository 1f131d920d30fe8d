"""Repairs step numbers that are rounded or restart each epoch, and drops lines that several ranks repeat."""

from collections import Counter, deque

from farm.events import Event, Metrics, Notice
from farm.readers.batches import steps_before
from farm.series.names import Kind, classify

_MAX_COPIES = 64
# Ranks on one pipe may be a few steps apart, so a shorter run of steps is not taken for an epoch.
_SHORTEST_EPOCH = 4


class StepCounter:
    """Converts the steps that a script prints to steps that count from the start of the run."""

    def __init__(self, from_step: int | None) -> None:
        self._last = self._from_step = from_step or 0
        self._interval = 0
        self._epoch: float | None = None
        self._offset = self._in_epoch = self._epoch_first_step = 0
        self._stride = 1
        self._rounded_values: dict[str, float] = {}
        self._evaluating_at: int | None = None
        self.restarts = Restarts()

    @property
    def last(self) -> int:
        return self._last

    def note(self, step: int) -> None:
        if step > self._last:
            self._interval, self._last = step - self._last, step

    def of_evaluation(self, step: int) -> int:
        """Caps the step of an evaluation that counts its own batches, which shows by its starting behind training."""
        if step < self._last:
            self._evaluating_at = self._last
        return min(step, self._last) if self._evaluating_at == self._last else step

    def unrounded(self, shown: int, unit: int, values: dict[str, float]) -> int:
        """Recovers the exact step from one such as `1K`, using the interval between the earlier lines."""
        if values != self._rounded_values:
            self._rounded_values = values
            expected = self._last + self._interval
            fits = self._interval and abs(expected - shown) <= unit / 2
            self._last = expected if fits else max(shown, self._last + 1)
        return self._last

    def across_epochs(self, step: int, epoch: float, total: int | None = None) -> int:
        """`total` is the 100 of `step 5/100`, which may be the length of the epoch or of the run."""
        if self._epoch is None and self._from_step and epoch % 1 == 0 and step < self._from_step:
            # A resumed run's first epoch follows those of the run that it resumes.
            if total:
                self._offset = steps_before(int(epoch), total, self._from_step) or 0
            elif step <= 1 < epoch:
                self._offset = self._from_step
        if self._epoch is None or epoch > self._epoch:
            # A repeated step is usually an epoch's summary. It is a restart only if it was the epoch's only step.
            restarts = step < self._in_epoch or step == self._in_epoch == self._epoch_first_step
            if self._epoch is not None and epoch % 1 == 0 and restarts:
                self._offset += self._in_epoch + (step == 0) * self._stride
            self._epoch, self._epoch_first_step, self._in_epoch = epoch, step, step
        elif epoch == self._epoch and step > self._in_epoch:
            self._stride, self._in_epoch = step - self._in_epoch, step
        return self._offset + step

    def renumber(self, events: list[Event]) -> list[Event]:
        """Repairs the steps of a metric file's records. Evaluation rows get the same offset as training rows."""
        renumbered: list[Event] = []
        for event in events:
            renumbered.append(event)
            if isinstance(event, Metrics) and event.step is not None:
                is_training, epoch = _loss_in(event.values) is not None, event.values.get("epoch")
                if not is_training:
                    event.step = self.restarts.place(event.step) if epoch is None else event.step + self._offset
                elif epoch is None:
                    event.step = self.restarts.follow(event.step, event.values, renumbered)
                else:
                    event.step = self.across_epochs(event.step, epoch)
        return renumbered


def _loss_in(values: dict[str, float]) -> float | None:
    return next((value for name, value in values.items() if classify(name)[0] is Kind.LOSS), None)


class Restarts:
    """Handles steps that start again where no epoch is printed.

    That means a new epoch, unless the loss is clearly back where it began: then the lines are another rank's or run's.
    """

    def __init__(self) -> None:
        self._offset = self._steps_in_epoch = 0
        self._first_step = self._previous_step = self._step = -1
        self._first: dict[str, float] = {}
        self._latest: deque[dict[str, float]] = deque(maxlen=16)

    def follow(self, step: int, values: dict[str, float], notices: list[Event]) -> int:
        """Returns the run's step for a record that has a training loss, and notices any restart."""
        if step > self._step:
            if not self._steps_in_epoch:
                self._first_step, self._first = step, values
            self._previous_step, self._step = self._step, step
            self._latest.append(values)
            self._steps_in_epoch += 1
        elif (
            step <= self._first_step and self._steps_in_epoch >= _SHORTEST_EPOCH and values.keys() == self._first.keys()
        ):
            first, loss = _loss_in(self._first) or 0.0, _loss_in(values) or 0.0
            if self._offset or not self._loss_restarted(first, loss):
                self._offset += self._step + (step == 0) * (self._step - self._previous_step)
                self._step, self._steps_in_epoch = step, 1
            elif loss != first:
                message = (
                    "the steps and the loss start again; steps that were already seen are checked only by `finite`"
                )
                notices.append(Notice(message=message))
        return self._offset + step

    def _loss_restarted(self, first: float, loss: float) -> bool:
        """True if the loss has fallen by clearly more than its noise, and is now near its first value again."""
        latest = [_loss_in(each) or 0.0 for each in self._latest]
        noise = [abs(a - 2 * b + c) for a, b, c in zip(latest, latest[1:], latest[2:], strict=False)]
        fall = first - sum(latest[-3:]) / 3
        return loss == first or (fall > 2.5 * sum(noise) / len(noise) and abs(loss - first) < fall / 3)

    def place(self, step: int) -> int:
        """Returns the run's step for any other record. A step far beyond the epoch's is taken as already global."""
        return self._offset + step if step <= 2 * self._step - min(self._previous_step, self._step) else step


class RankDuplicates:
    """Drops the other ranks' copies of lines that show neither a step nor a rank.

    If the first two lines each come R times, R ranks are printing. From then on one copy in R is kept, so a value
    that really repeats is not lost.
    """

    def __init__(self) -> None:
        self._ranks: int | None = None
        self._copies: Counter[str] = Counter()
        self._held: list[tuple[int, Event]] = []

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
            self._held.append((self._copies[key], event))
            return self.close() if self._copies[key] > _MAX_COPIES else []
        return [*self.close(), event] if len(self._copies) > 3 else [event]

    def close(self) -> list[Event]:
        """Decides how many ranks there are, and returns the held lines that were not another rank's copies."""
        if self._ranks is not None:
            return []
        first, second = [*self._copies.values(), 0, 0][:2]
        self._ranks = first if first == second > 1 else 1
        self._copies = Counter({key: count % self._ranks for key, count in self._copies.items()})
        return [event for copy, event in self._held if (copy - 1) % self._ranks == 0]
