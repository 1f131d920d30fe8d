"""Finds whole epochs that a resumed run repeats or skips, which its step numbers need not show."""

from itertools import pairwise

from farm.model.curve import Curve
from farm.series.numbering import Numbering


def epoch_length(epochs: Curve, updates: int) -> int | None:
    """The updates in an epoch, if the log shows every epoch and they are all equally long."""
    ends = dict(zip(epochs.values, epochs.steps, strict=True))
    first = min(ends, default=None)
    if first not in (0, 1) or list(ends) != [first + index for index in range(len(ends))] or updates % len(ends):
        return None
    lengths = [later - earlier for earlier, later in pairwise(ends.values())]
    if lengths and max(lengths) - min(lengths) > Numbering.of(epochs, epochs).interval:
        return None
    return updates // len(ends)


def extra_by_epochs(before: Curve, now: Curve, length: int, update: int, last_update: int) -> int | None:
    """How many more updates the run took than its last epoch accounts for. None if its epochs cannot tell."""
    first = before.values[0]
    was_finished = update == round(max(before.values) - first + 1) * length
    if update % length or (now.values[0] == first and (was_finished or max(now.values) != max(before.values))):
        # It resumes within an epoch, or counts epochs from its own start.
        return None
    extra = last_update - round(max(now.values) - first + 1) * length
    # A run that is told to stop within an epoch is off by less than a whole one.
    return 0 if extra % length or now.values[0] == first + update // length else extra
