"""Keeps secrets out of a stage's log and events."""

import os

from farm.events import Event, Metrics
from farm.runner.messages import AttemptSpec
from farm.util import masking
from farm.util.credentials import PASSWORD_VARIABLE, credentials


class Masker(masking.Masker):
    @classmethod
    def of(cls, spec: AttemptSpec) -> "Masker":
        """A node may have values of its own for the suite's secrets and the farm's, so those are masked too."""
        declared = spec.hidden.names - {PASSWORD_VARIABLE}
        on_node = credentials(os.environ) | {os.environ.get(name, "") for name in declared}
        return cls([*spec.hidden.masked, *on_node])

    def events(self, events: list[Event]) -> None:
        # Nearly all events are metrics, whose only text is their names, and these repeat at every step.
        names = {name for event in events if isinstance(event, Metrics) for name in event.values}
        in_names = any(self.text(name) != name for name in names)
        for event in events:
            if in_names or not isinstance(event, Metrics):
                self.value(event)
