"""Reads progress bars: the values in Lightning's and tqdm's, and the step in Hugging Face Trainer's."""

from collections import deque

from farm.events import Event, Metrics
from farm.series.names import Kind, classify


class BarValues:
    """Gives one event for each step, although a bar is redrawn many times, at first with the old step's values."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._position = self._offset = 0
        self._values_lead: int | None = None
        self._emitted_step = -1
        self._unchanged: Metrics | None = None

    def read(self, event: Metrics, position: int) -> list[Event]:
        if self._values_lead is None:
            # A bar that shows values at position 0 is given each step's values before it advances.
            self._values_lead = int(position == 0 and event.step is None)
        if position < self._position:
            self._offset += self._position
        self._position = position
        if event.step is None:
            event.step = self._offset + position + self._values_lead
        # A step with unchanged values is held back until the bar moves on, in case its own values are still to come.
        moved_on = self._unchanged and self._unchanged.step != event.step
        events = self.flush() if moved_on and not self._values_lead else []
        changed = {name for name, value in event.values.items() if self._shown.get(name) != repr(value)}
        self._shown = {name: repr(value) for name, value in event.values.items()}
        event.values = {name: value for name, value in event.values.items() if name in changed or _is_per_step(name)}
        if any(classify(name)[0] is not Kind.EPOCH for name in changed):
            self._emitted_step, self._unchanged = event.step, None
            events.append(event)
        elif event.step > self._emitted_step:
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
        return [] if self._values_lead else self.flush()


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
