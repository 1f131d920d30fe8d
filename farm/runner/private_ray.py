"""Tells a job that hangs from one whose private Ray has too few CPUs or GPUs, which is no regression."""

from farm.events import Event, Metrics
from farm.events.resources import Unplaced
from farm.runner.messages import Outcome

# A job may ask for a placement group, wait a moment, and then ask for a smaller one.
_PATIENCE = 20.0


class PlacementWatch:
    def __init__(self) -> None:
        self._waiting, self._since, self._has_stepped = Unplaced(), 0.0, False

    def note(self, events: list[Event], now: float) -> None:
        for event in events:
            if type(event) is Unplaced:
                self._waiting, self._since = event, now
            elif type(event) is Metrics:
                self._since, self._has_stepped = now, self._has_stepped or bool(event.step)

    def is_stuck(self, now: float) -> bool:
        return self._waiting.hopeless and not self._has_stepped and now - self._since > _PATIENCE

    def blame(self, now: float, has_stalled: bool) -> Outcome | None:
        """Once training has begun, work that merely queues is as likely to be the effect of a hang as its cause."""
        waiting = self._waiting
        if waiting.message and (self.is_stuck(now) or (has_stalled and (waiting.hopeless or not self._has_stepped))):
            message = f"the job's own Ray waits for {waiting.message}; give the stage more under `resources`"
            return Outcome(how="error", code="cannot-place", message=message)
        return None
