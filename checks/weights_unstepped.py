"""Tells an optimizer that has stopped stepping from backward passes that are not meant to end in an update.

Those measure a Fisher matrix, score weights for pruning, or give one sample's gradient. No loss is logged during them.
The log and the probe's events may overtake each other, so the order in which they arrive proves nothing by itself.
"""

from math import inf

from farm.events.probe import Unstepped
from farm.series.names import Kind
from farm.series.stream import Listener, Series, Stream

_UPDATES = "probe/backwards"
_LOGGED, _LOGGED_AT_THE_START = 3, 2
# With no logged loss to go by, this many passes must have had their gradients cleared. A script that may be reading
# them gets longer, for as long as it runs.
_CLEARED, _CLEARED_IF_READ = 20, 4096
# Passes whose gradients are kept may be a longer accumulation, as when the batch size is ramped up.
_FEWEST_PASSES, _FEWEST_IF_KEPT = 16, 512


class StepEvidence:
    def __init__(self, stream: Stream, from_step: int) -> None:
        self._stream, self._from_step = stream, from_step
        self._most_backwards, self._backwards, self._update = 1.0, 0.0, 0
        self._logged_at: list[float] = []
        """When the first few losses since the latest update were read."""

    def follow(self, series: Series) -> Listener | None:
        if series.name == _UPDATES:
            return self._note_update
        return self._note_loss if series is self._loss else None

    @property
    def _loss(self) -> Series | None:
        """The loss that the script itself logs."""
        loss = self._stream.lead(Kind.LOSS)
        return None if loss is None or loss.probe else loss

    def _note_update(self, step: int, backwards: float) -> None:
        self._most_backwards, self._backwards = max(self._most_backwards, backwards), self._backwards + backwards
        self._update, self._logged_at = step - self._from_step, []

    def _note_loss(self, step: int, value: float) -> None:
        time = self._stream.time
        # Lines that were read at once count as one, since they may be a backlog from before the update.
        if len(self._logged_at) < _LOGGED and time not in self._logged_at:
            self._logged_at.append(-inf if time is None else time)

    def _are_many(self, event: Unstepped, fewest: int = _FEWEST_PASSES) -> bool:
        return event.backwards >= max(fewest, 4 * self._most_backwards)

    def is_overdue(self, event: Unstepped) -> bool:
        """Judges a running stage. Lines that were read after the event may belong to later updates."""
        logged = sum(event.time is None or time <= event.time for time in self._logged_at)
        limit = _CLEARED_IF_READ if event.reads_gradients else _CLEARED
        if not event.update:
            return event.cleared >= (3 if logged >= _LOGGED_AT_THE_START else limit)
        is_training = logged >= _LOGGED if self._loss else event.cleared >= limit
        return is_training and self._are_many(event, _FEWEST_PASSES if event.cleared else _FEWEST_IF_KEPT)

    def never_stepped_again(self, event: Unstepped) -> bool:
        """Judges the last event once the stage has ended, and all its log lines have arrived."""
        if not event.update or event.update != self._update or not self._are_many(event):
            return False
        if self._loss is None:
            return event.cleared >= _CLEARED
        # A script that counts its batches shows by its last step that it took these passes for training.
        further_steps = self._loss.last_step - self._from_step - self._backwards
        return len(self._logged_at) >= _LOGGED or event.backwards / 2 <= further_steps <= event.backwards + 1
