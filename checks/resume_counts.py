"""Finds updates and epochs that a resumed run repeats or skips on the way to its end."""

from dataclasses import dataclass

from farm.checks.resume_epochs import epoch_length, extra_by_epochs
from farm.checks.resume_start import extra_updates
from farm.checks.resume_state import Checkpoints
from farm.model.context import Trace
from farm.series.numbering import Numbering
from farm.series.stream import Stream
from farm.util.text import plural


@dataclass(frozen=True)
class Miscount:
    message: str
    step: int | None
    expected: int


@dataclass(frozen=True)
class Counts:
    """A resumed run that made `made` updates after the original's update `resumed_at`."""

    made: int
    resumed_at: int
    original: Trace
    printed: Numbering | None

    @property
    def left(self) -> int:
        """How many updates the original made from there."""
        updates = self.original.curves.get("probe/lr")
        return updates.steps[-1] - self.resumed_at if updates else 0

    def by_steps(self, last: int, renumbered: bool) -> Miscount | None:
        """`last` is the last step that the run printed."""
        if not self.printed or self.resumed_at >= self.printed.last_update:
            return None
        if not (extra := extra_updates(self.printed, last, self.resumed_at + self.made, renumbered)):
            return None
        what = f"{'repeats' if extra > 0 else 'skips'} {plural(abs(extra), 'step')}"
        took = f"it took {plural(self.made, 'update')} to reach step {last}"
        return Miscount(f"the resumed run {what}: {took}; expected {self.made - extra}", last, self.made - extra)

    def asked(self, steps: int | None) -> int | None:
        """How many updates the stage's `steps` calls for."""
        if steps is not None and (printed := self.printed) and not printed.counts_updates:
            steps = round(steps / printed.per_update) if printed.last else None
        return None if steps is None else steps - self.resumed_at

    def by_epochs(self, stream: Stream, checkpoints: Checkpoints, steps: int | None) -> Miscount | None:
        made, left, asked = self.made, self.left, self.asked(steps)
        before = self.original.curves.get("probe/lr")
        # A script that counts from 0 makes one more update than its last step says.
        if not before or made == left or (asked is not None and made - asked in (0, 1)):
            return None
        name, extra, advice = self.original.leads.get("epoch", ""), None, ""
        epochs, own = self.original.curves.get(name), stream.series.get(name)
        if epochs and own and own.curve.steps and (length := epoch_length(epochs, before.steps[-1])):
            extra = extra_by_epochs(epochs, own.curve, length, self.resumed_at, self.resumed_at + made)
        if extra is None:
            # Only the length is left to go by, and no length but one epoch more or less is taken for a mistake.
            gaps = [made - left] * bool(left) if asked is None else [made - asked, made - asked - 1]
            extra = next((gap for gap in gaps if abs(gap) > 1 and checkpoints.count_in_units_of(abs(gap))), 0)
            length, advice = abs(extra), " (if it is meant to end there, say so with `steps`)"
        if not (extra and length):
            return None
        what = f"{'repeats' if extra > 0 else 'skips'} {plural(abs(extra) // length, 'epoch')}"
        took = f"it made {plural(made, 'update')} after the original's update {self.resumed_at}"
        message = f"the resumed run {what}: {took}; expected {made - extra}{advice}"
        return Miscount(message, stream.clock.step, made - extra)
