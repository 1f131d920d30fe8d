"""How long a job's runs usually are, and how often they log."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

from farm.model.context import MIN_RUNS
from farm.model.curve import Curve

# A run of a job whose length varies is short at about half of the usual length.
_SHORT_SHARE = 0.55
# One or two runs cannot show how much lengths vary. Caution is cheap then, since it only puts off learning.
_SHORT_SHARE_WHILE_LEARNING = 0.75


class Span(NamedTuple):
    """How far a series got, in steps since the stage began."""

    length: float
    interval: int
    """The most steps between two of its values."""

    @classmethod
    def of(cls, curve: Curve, from_step: int | None) -> "Span":
        # A series that counts epochs has lower numbers than the step that a resumed stage starts from.
        length = curve.steps[-1] - (from_step if from_step and from_step <= curve.steps[0] else 0)
        return cls(length, max((later - earlier for earlier, later in pairwise(curve.steps)), default=length or 1))

    def misses(self, length: float) -> bool:
        """True if a run of this length would have logged another value."""
        return self.length + self.interval <= length


class UsualLength(NamedTuple):
    """A run that misses `to_pass` is a regression, and one that misses `to_trust` is kept out of the baseline."""

    usual: float
    to_pass: float
    to_trust: float
    is_fixed: bool = False


def usual_length(spans: Sequence[Span], cap: float = inf) -> UsualLength:
    """Takes the trusted runs, oldest first. Lengths over `cap` count as `cap`."""
    spans = [span._replace(length=min(span.length, cap)) for span in spans]
    lengths = [span.length for span in spans]
    if (fixed := _fixed_length(spans)) is not None:
        return UsualLength(fixed, fixed, fixed, is_fixed=True)
    usual, shortest, longest = median(lengths), min(lengths), max(lengths)
    to_pass = min(_SHORT_SHARE * usual, shortest * (shortest / (longest or 1)) ** 2)
    if len(lengths) >= MIN_RUNS:
        return UsualLength(usual, to_pass, _SHORT_SHARE * usual)
    return UsualLength(usual, to_pass, usual if lengths.count(usual) > 1 else _SHORT_SHARE_WHILE_LEARNING * longest)


def _fixed_length(spans: Sequence[Span]) -> float | None:
    """The latest length that three runs in a row had, unless some trusted run fell back to less than that."""
    for start in reversed(range(len(spans) - MIN_RUNS + 1)):
        length = spans[start].length
        if all(span.length == length for span in spans[start : start + MIN_RUNS]):
            varies = any(later.misses(min(earlier.length, length)) for earlier, later in pairwise(spans))
            return None if varies else length
    return None


def log_the_same_steps(curves: Sequence[Curve]) -> bool:
    """False for a series that is logged by the clock, or whenever something happens, such as an episode's end."""
    longest = max((curve.steps for curve in curves), key=len)
    return all(curve.steps[:-1] == longest[: len(curve.steps) - 1] for curve in curves)
