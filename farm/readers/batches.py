"""Reads lines that count an epoch's batches in brackets, as torchvision's, timm's and MMEngine's do.

Epoch: [2]  [ 5/15]  loss: 0.57 (0.60)
Test: [ 1/1]  Loss: 0.236 (0.286)
"""

from farm.events import Event, Metrics


def steps_before(epoch: int, length: int, from_step: int | None) -> int | None:
    """Returns where an epoch begins, if that fits the step that the run resumes from. Epochs count from 0 or 1."""
    if not from_step:
        return None
    # A script that counts its steps from 0 names its checkpoint one step early.
    starts = (epoch * length, (epoch - 1) * length)
    return next((start for start in starts if start >= 0 and start - 1 <= from_step < start + length - 1), None)


class EpochBatches:
    """A training line's step is the number of batches so far. An evaluation's is its epoch's last step."""

    def __init__(self, from_step: int | None) -> None:
        self._from_step = from_step
        self._epoch: int | None = None
        self._offset = self._finished = self._length = self._stride = self._shift = 0
        self._evaluation: Metrics | None = None
        self._evaluated_batches = 0

    @property
    def started(self) -> bool:
        return self._epoch is not None

    def training_step(self, epoch: int, batch: int, length: int) -> int:
        if self._epoch is None:
            start = steps_before(epoch, length, self._from_step)
            # With nothing to go by, a run that begins at epoch 1 is taken to count from 1.
            self._offset = start if start is not None else epoch * length if epoch > 1 and batch <= length else 0
            self._shift = int(batch == 0)
        elif epoch < self._epoch and (epoch > 1 or self._epoch - epoch == 1):
            # Ranks that share a pipe may be an epoch apart.
            return max(self._offset - (self._epoch - epoch) * length, 0) + batch + self._shift
        elif epoch != self._epoch and batch + self._shift <= self._finished:
            self._offset, self._finished = self._epoch_end(), 0
        batch += self._shift
        self._stride = max(self._stride, batch - self._finished)
        self._epoch, self._length, self._finished = epoch, length, max(self._finished, batch)
        return self._offset + batch

    def _epoch_end(self) -> int:
        """An epoch whose lines stop well short of its length was cut short, and counts only as far as they go."""
        is_whole = self._finished + self._stride >= self._length or self._stride == self._finished == 1
        return self._offset + (max(self._length, self._finished) if is_whole else self._finished)

    def evaluate(self, event: Metrics, batch: int) -> list[Event]:
        """Holds the line back, since only an evaluation's last line averages all of its batches."""
        events = self.flush() if batch <= self._evaluated_batches else []
        event.step = self._epoch_end() if self.started else None
        self._evaluation, self._evaluated_batches = event, batch
        return events

    def flush(self) -> list[Event]:
        held, self._evaluation = self._evaluation, None
        return [held] if held else []
