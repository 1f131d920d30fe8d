"""Pairs a resumed run's values with the original's."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.noise import allowed_rise
from farm.series.precision import Precision
from farm.series.stream import Series

SMOOTHING = 5
_WINDOW = 20


class Pair(NamedTuple):
    step: int
    """In the resumed run's numbering."""
    value: float
    expected: float


class Rise(NamedTuple):
    first: int
    last: int
    level: float
    expected: float
    allowed: float


class Comparison:
    """One series of the resumed run beside the original's, whose steps are `shift` higher."""

    def __init__(self, series: Series, original: Curve, tolerance: float, shift: int = 0) -> None:
        self.series, self.original, self.shift = series, original, shift
        self.compared = 0
        self.mismatch: Pair | None = None
        """The first pair that differs."""
        self.matched = 0
        """How many pairs came before it."""
        self.skip_to = -1
        """Steps up to this one are not compared."""
        self._tolerance, self._precision = tolerance, Precision(original.values)
        self._window: deque[Pair] = deque(maxlen=_WINDOW)

    def agree(self, value: float, expected: float) -> bool:
        floor = 0 if self.series.kind is Kind.LR else 1e-6
        allowed = max(self._tolerance * abs(expected), 1.001 * self._precision.last_digit(expected), floor)
        return abs(value - expected) <= allowed

    def new_pairs(self, ended: bool) -> Iterator[Pair]:
        curve = self.series.curve
        # Where a step has several values, its mean is known only once the next step has begun.
        end = len(curve.steps) - (self.original.repeats and not ended)
        for index in range(bisect_right(curve.steps, self.skip_to), end):
            step = self.skip_to = curve.steps[index]
            if (expected := self.original.at(step + self.shift)) is not None:
                pair = Pair(step, curve.values[index], expected)
                self.compared += 1
                self._window.append(pair)
                if self.mismatch is None and self.agree(pair.value, expected):
                    self.matched += 1
                elif self.mismatch is None:
                    self.mismatch = pair
                yield pair

    def rise(self) -> Rise | None:
        """The latest values, if they are worse than the original's by more than its noise."""
        steps, values, expected = zip(*self._window, strict=True)
        level, then = median(values), median(expected)
        if level <= then:
            return None
        allowed = allowed_rise(self.original, [step + self.shift for step in steps], then)
        return Rise(steps[0], steps[-1], level, then, allowed) if level - then > allowed else None


class Landing(NamedTuple):
    """Where a resumed loss begins, beside where the original's began and ended. All are smoothed."""

    level: float
    start: float
    end: float
    noise: float

    @classmethod
    def of(cls, resumed: Curve, original: Curve) -> "Landing":
        values = original.values
        span = max(1, min(SMOOTHING, len(values) // 4))
        noise = median(abs(a - b) for a, b in pairwise(values)) / span**0.5
        return cls(fmean(resumed.values[:span]), fmean(values[:span]), fmean(values[-span:]), noise)

    @property
    def restarted(self) -> bool:
        return abs(self.level - self.start) < abs(self.level - self.end) and self.level - self.end > 2 * self.noise

    @property
    def went_on(self) -> bool:
        return self.start - self.level > max(self.level - self.end, 4 * self.noise)
