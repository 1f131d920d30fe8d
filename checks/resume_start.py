"""Judges the step numbers that a resumed run prints."""

from typing import NamedTuple

from farm.checks.resume_curves import Comparison, Landing
from farm.model.curve import Curve
from farm.series.numbering import Numbering, find_values, next_step


class Start(NamedTuple):
    shift: int | None = 0
    """What to add to the printed steps to get the original's. None if they cannot be compared."""
    expected: int | None = None
    """If the run starts at the wrong step, the right one."""


def start_after_update(loss: Comparison, update: int, printed: Numbering, has_epochs: bool, first_loss: float) -> Start:
    """For a run that the probe has placed after `update`, and whose first backward passes had `first_loss`."""
    curve, original = loss.series.curve, loss.original
    first = curve.steps[0]
    position = update * printed.per_update
    if first <= max(printed.first, 1) < position - 1 or (has_epochs and first < position - printed.interval - 1):
        # It counts from its own start, or from its epoch's.
        return Start(shift=None)
    if not printed.counts_updates:
        return Start()
    if printed.offset is None:
        return Start(expected=None if 0 <= first - update <= printed.interval + 1 else update + 1)
    expected = update + 1 + printed.offset
    if first == expected - 1:
        # A line that comes before the first update, such as an evaluation, does not repeat a step.
        again, following, then = original.at(first), curve.at(expected), original.at(expected)
        matches = (curve.values[0], again), (following, then), (following, first_loss)
        if any(ours is not None and theirs is not None and loss.agree(ours, theirs) for ours, theirs in matches):
            loss.skip_to = first
            return Start()
    return Start(expected=None if first == expected else expected)


def start_by_curve(loss: Comparison, from_step: int | None, epochs: Curve | None, by_noise: bool) -> Start:
    """For a run of which only the printed curve is known."""
    curve, original = loss.series.curve, loss.original
    first = curve.steps[0]
    if from_step is None:
        if len(original.steps) < 2 or first > min(original.steps[0], 1):
            return Start()
    elif _follows(curve, original, from_step, first) or _begins_epoch(epochs, from_step, first):
        return Start()
    if curve.steps[1:] and first <= next_step(original, original.steps[0] - (original.steps[0] > 0)):
        # Its count began again. Its values may still show that it went on from the right place.
        places = find_values(original, curve.values[:3], loss.agree)
        for step in places if original.steps[0] not in places else ():
            if (
                from_step is None
                or _follows(curve, original, from_step, step)
                or _begins_epoch(epochs, from_step, step)
            ):
                return Start(shift=step - first)
        nothing_to_match = from_step is not None and from_step >= original.steps[-1]
        if not places and (nothing_to_match or by_noise) and original.steps[1:] and Landing.of(curve, original).went_on:
            return Start(shift=None)
    return Start(expected=(from_step or 0) + 1)


def _follows(curve: Curve, original: Curve, from_step: int, step: int) -> bool:
    own_interval = curve.steps[1] - curve.steps[0] if curve.steps[1:] else 1
    interval = max(own_interval, next_step(original, from_step) - from_step)
    # A script that counts from 0 calls its next update `from_step`. A sparse log does not show how it counts.
    may_count_from_zero = original.steps[0] == 0 or own_interval > 1
    return from_step < step <= from_step + interval or (step == from_step and may_count_from_zero)


def _begins_epoch(epochs: Curve | None, epoch: int, step: int) -> bool:
    """True if `step` is the original's first after that epoch, whether epochs count from 0 or from 1."""
    if epochs is None or step not in epochs.steps[1:]:
        return False
    at = epochs.steps.index(step)
    return int(epochs.values[at - 1]) < int(epochs.values[at]) and int(epochs.values[at]) - epoch in (0, 1)


def start_without_original(curve: Curve, from_step: int) -> Start:
    first, interval = curve.steps[0], curve.steps[1] - curve.steps[0] if curve.steps[1:] else None
    is_right = first >= from_step and (interval is None or first - from_step <= interval)
    return Start(expected=None if is_right else from_step + 1)


def extra_updates(printed: Numbering, last: int, last_update: int, renumbered: bool) -> int:
    """How many more updates than the original the resumed run took to reach its last step. 0 if that is unknown."""
    extra = last_update - printed.last_update
    if printed.offset is not None and not renumbered:
        return last_update + printed.offset - last
    if last != printed.last or printed.last + printed.interval < printed.last_update:
        return 0
    # A sparse log hides a few last steps, which may differ on purpose.
    return extra if abs(extra) == 1 or abs(extra) * printed.per_update >= printed.interval else 0
