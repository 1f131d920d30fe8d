"""Reads progress bars: the values in Lightning's and tqdm's, and the step in Hugging Face Trainer's."""

from collections import deque
from math import isfinite

from farm.events import Event, Metrics
from farm.readers.batches import steps_before
from farm.series.names import Kind, classify

_MAX_UNPLACED = 4096


class BarValues:
    """Gives one event for each step, although a bar is redrawn many times, at first with the old step's values."""

    def __init__(self, from_step: int | None) -> None:
        self._from_step = from_step
        self._shown: dict[str, str] = {}
        self._position = self._offset = self._opened_at = 0
        self._total: int | None = None
        self._values_lead: int | None = None
        self._emitted_step = -1
        self._unchanged: Metrics | None = None
        self._draws = 0
        """How often the bar has been drawn with values at its present position."""
        self._unplaced: list[Metrics] = []
        self._longest_jump = 0
        self._has_begun_again = False

    def begin(self, total: int | None) -> None:
        """Takes a bar at position 0 with no values. If it is as long as the last, it may be the next epoch's."""
        if total and total == self._total:
            self._has_begun_again = True

    def read(
        self, event: Metrics, position: int, total: int | None, epoch: float | None, is_unmoved: bool
    ) -> list[Event]:
        if self._values_lead is None:
            # A resumed run may open its bar part-way, with tqdm's `initial`.
            self._position = self._opened_at = position if is_unmoved else 0
            # A bar that shows values where it opened is given each step's values before it advances.
            self._values_lead = int(position == self._opened_at and event.step is None)
            if total and epoch is not None and epoch % 1 == 0:
                self._offset = steps_before(int(epoch), total, self._from_step) or 0
        events: list[Event] = []
        is_new_bar = self._has_begun_again and position <= self._position and _values_of(event) != self._shown
        if position < self._position or is_new_bar:
            events += self._end_epoch()
        self._has_begun_again = False
        if position > self._position:
            events += self._place(position - self._position)
            self._longest_jump = max(self._longest_jump, position - self._position)
        self._position, self._total = position, total
        self._draws += 1
        if event.step is None:
            if self._values_lead and position == total and _values_of(event) == self._shown:
                # No step follows the full bar.
                return events
            event.step = self._offset + position + self._values_lead
            if self._values_lead and self._draws > 1 + (position != self._opened_at):
                self._unplaced.append(event)
                is_urgent = not all(map(isfinite, event.values.values())) or len(self._unplaced) >= _MAX_UNPLACED
                return events + self._place(None) if is_urgent else events
        return events + self._emit(event)

    def _place(self, jump: int | None) -> list[Event]:
        """Gives steps to the further values that were drawn at one position, now that the next position is known.

        tqdm moves the position of `for x in tqdm(...)` only every 0.1 s, though `set_postfix` draws at each step. If
        the position moves by one, the values were those of one step's micro-batches.
        """
        unplaced, self._unplaced, events = self._unplaced, [], []
        self._draws = self._draws if jump is None else 0
        for number, event in enumerate(unplaced, 1):
            event.step = self._offset + self._position + 1 + number * (jump or 0) // (len(unplaced) + 1)
            events += self._emit(event) + (self.flush() if (jump or 0) > 1 else [])
        return events

    def _end_epoch(self) -> list[Event]:
        """Works out how far the bar went, since one with `leave=False` is erased before its last position is drawn."""
        length = max(self._position, self._emitted_step - self._offset if self._values_lead else 0)
        unseen = len(self._unplaced) if self._values_lead else 2 * max(self._longest_jump - 1, 0)
        if self._total and self._position < self._total <= length + unseen:
            length = self._total
        else:
            # Closing a bar draws it once more.
            shown = [self._shown, *map(_values_of, self._unplaced)]
            if shown[-2:-1] == shown[-1:]:
                self._unplaced.pop()
            length += len(self._unplaced) if self._longest_jump != 1 else 0
        events = self._place(length - self._position)
        self._offset, self._position, self._opened_at = self._offset + length, 0, 0
        return events

    def _emit(self, event: Metrics) -> list[Event]:
        step = event.step or 0
        # A step with unchanged values is held back until the bar moves on, in case its own values are still to come.
        moved_on = self._unchanged and self._unchanged.step != event.step
        events = self.flush() if moved_on and not self._values_lead else []
        changed = {name for name, value in event.values.items() if self._shown.get(name) != repr(value)}
        self._shown = _values_of(event)
        event.values = {name: value for name, value in event.values.items() if name in changed or _is_per_step(name)}
        if any(classify(name)[0] is not Kind.EPOCH for name in changed):
            self._emitted_step, self._unchanged = step, None
            events.append(event)
        elif step > self._emitted_step:
            if self._values_lead and self._unchanged and self._unchanged.step == event.step:
                return self.flush()
            self._unchanged = event
        return events

    def flush(self) -> list[Event]:
        """Returns the step that was held back because its values equal the previous step's."""
        held, self._unchanged = self._unchanged, None
        if held is None or held.step is None:
            return []
        self._emitted_step = held.step
        return [held]

    def close(self) -> list[Event]:
        return self._end_epoch() if self._values_lead else self.flush()


def _values_of(event: Metrics) -> dict[str, str]:
    return {name: repr(value) for name, value in event.values.items()}


def _is_per_step(name: str) -> bool:
    return classify(name)[0] not in (Kind.EVAL, Kind.EVAL_LOSS) and not name.endswith("_epoch")


class TrainerSteps:
    """Finds the step of Trainer's lines, which print none. Trainer clears its bar, prints, and redraws at that step.

    Where output is buffered the lines come late, and are matched to the redraws in order.
    """

    def __init__(self) -> None:
        self._position: int | None = None
        self._cleared = False
        self._redraws: deque[int] = deque(maxlen=4096)
        self.pending: Metrics | None = None
        self._step = 0
        self._epoch: float | None = None

    def clear(self) -> None:
        self._cleared = True

    def draw(self, position: int) -> list[Event]:
        self._position = position
        if self._cleared and self.pending is None:
            self._redraws.append(position)
        self._cleared = False
        return self.flush()

    def read(self, event: Metrics) -> list[Event]:
        is_training = "loss" in event.values
        if self._position is None:
            return [event]
        events = self.flush()
        if self._cleared and (is_training or not self._redraws or self._redraws[-1] <= self._step):
            self._redraws.clear()
            self.pending = event
            return events
        if is_training or event.values.get("epoch") != self._epoch:
            while self._redraws and self._redraws[0] <= self._step:
                self._redraws.popleft()
            self._step = self._redraws[0] if self._redraws else max(self._position, self._step + is_training)
        return [*events, self._with_step(event)]

    def flush(self) -> list[Event]:
        held, self.pending = self.pending, None
        if held is None:
            return []
        self._step = self._position or 0
        return [self._with_step(held)]

    def _with_step(self, event: Metrics) -> Metrics:
        event.step, self._epoch = self._step, event.values.get("epoch")
        return event
