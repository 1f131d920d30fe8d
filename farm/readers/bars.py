"""What progress bars tell: Lightning's and tqdm's values, and the steps of Trainer's lines."""

from __future__ import annotations

from collections import deque

from farm.events import Event, Metrics
from farm.series.names import Kind, classify


class BarValues:
    """A bar is redrawn many times a step, first with the step before's values. Only a change is news."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._position = self._offset = 0
        self._ahead: int | None = None
        self._told = -1
        self._unchanged: Metrics | None = None

    def read(self, event: Metrics, position: int) -> list[Event]:
        if self._ahead is None:
            # A bar that has values at 0 gets each step's before it moves.
            self._ahead = int(position == 0 and event.step is None)
        if position < self._position:
            self._offset += self._position
        self._position = position
        if event.step is None:
            event.step = self._offset + position + self._ahead
        events = self.flush() if self._unchanged and self._unchanged.step != event.step and not self._ahead else []
        changed = {name for name, value in event.values.items() if self._shown.get(name) != repr(value)}
        self._shown = {name: repr(value) for name, value in event.values.items()}
        event.values = {name: value for name, value in event.values.items() if name in changed or _per_step(name)}
        if any(classify(name)[0] is not Kind.EPOCH for name in changed):
            self._told, self._unchanged = event.step, None
            events.append(event)
        elif event.step > self._told:
            if self._ahead and self._unchanged and self._unchanged.step == event.step:
                return self.flush()
            self._unchanged = event
        return events

    def flush(self) -> list[Event]:
        """Gives a step whose values turned out to equal those before."""
        held, self._unchanged = self._unchanged, None
        if held is None or held.step is None:
            return []
        self._told = held.step
        return [held]

    def close(self) -> list[Event]:
        return [] if self._ahead else self.flush()


def _per_step(name: str) -> bool:
    return classify(name)[0] not in (Kind.EVAL, Kind.EVAL_LOSS) and not name.endswith("_epoch")


class TrainerSteps:
    """Trainer's lines have no step, but it clears its bar for each and redraws it at that step.

    Where output is buffered the lines come late, and are matched to the redraws in order.
    """

    def __init__(self) -> None:
        self._position: int | None = None
        self._cleared = False
        self._redraws: deque[int] = deque(maxlen=4096)
        self.held: Metrics | None = None
        self._step = 0
        self._epoch: float | None = None

    def clear(self) -> None:
        self._cleared = True

    def draw(self, position: int) -> list[Event]:
        self._position = position
        if self._cleared and self.held is None:
            self._redraws.append(position)
        self._cleared = False
        return self.flush()

    def read(self, event: Metrics, trains: bool) -> list[Event]:
        if self._position is None:
            return [event]
        events = self.flush()
        if self._cleared and (trains or not self._redraws or self._redraws[-1] <= self._step):
            self._redraws.clear()
            self.held = event
            return events
        if trains or event.values.get("epoch") != self._epoch:
            while self._redraws and self._redraws[0] <= self._step:
                self._redraws.popleft()
            self._step = self._redraws[0] if self._redraws else max(self._position, self._step + trains)
        return [*events, self._stamped(event)]

    def flush(self) -> list[Event]:
        held, self.held = self.held, None
        if held is None:
            return []
        self._step = self._position or 0
        return [self._stamped(held)]

    def _stamped(self, event: Metrics) -> Metrics:
        event.step, self._epoch = self._step, event.values.get("epoch")
        return event
