"""Tells interleaved runs from the micro-batches or ranks of one run, when no column does.

The values of one step are averaged. That is right for one run, but a healthy run would carry one that does not learn.
"""

from collections.abc import Sequence
from itertools import pairwise, permutations
from math import hypot, isfinite, sqrt
from statistics import median, mode
from typing import NamedTuple

from farm.series.stream import PLACEHOLDER_LOSS
from farm.util.text import show_number

_MAX_STEPS, _MAX_VALUES_OF_A_STEP = 1024, 64
_MIN_STEPS, _MIN_TURNS = 8, 4
_SIGMAS = 5


def _window(steps: int) -> int:
    return max(steps // 8, 3)


class _Trend(NamedTuple):
    start: float
    end: float
    noise: float
    """The standard deviation of one value."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "_Trend":
        window = _window(len(values))
        bends = [a - 2 * b + c for a, b, c in zip(values, values[1:], values[2:], strict=False)]
        return cls(median(values[:window]), median(values[-window:]), hypot(*bends) / sqrt(6 * len(bends)))

    @property
    def fall(self) -> float:
        return self.start - self.end

    def lags(self, other: "_Trend", margin: float) -> bool:
        """True if it falls less than half as far as the other, also as a share of its start."""
        is_less = 2 * self.fall < other.fall and 2 * self.fall * abs(other.start) <= other.fall * abs(self.start)
        return is_less and other.fall > 0 and other.fall - self.fall > margin

    def __str__(self) -> str:
        return f"from {show_number(self.start)} to {show_number(self.end)}"


class SharedSteps:
    """The values that one loss has at each step. In a long run, only evenly spaced steps are kept."""

    def __init__(self) -> None:
        self._values: dict[float, list[float]] = {}
        self._latest, self._count, self._stride = -1.0, 0, 1
        self._turns, self._has_repeated = 0, False
        """How often a new step came after a repeated one. A resume repeats many steps, but takes only one turn."""

    def add(self, step: float, value: float) -> None:
        if not isfinite(value) or value == PLACEHOLDER_LOSS:
            return
        if step <= self._latest:
            self._has_repeated = True
            if 0 < len(values := self._values.get(step, [])) < _MAX_VALUES_OF_A_STEP:
                values.append(value)
            return
        self._turns += self._has_repeated
        if self._count % self._stride == 0:
            self._values[step] = [value]
        self._latest, self._count, self._has_repeated = step, self._count + 1, False
        if len(self._values) > _MAX_STEPS:
            self._values, self._stride = dict(list(self._values.items())[::2]), 2 * self._stride

    def separate_curves(self) -> str:
        """Describes two curves among the values that cannot be of one run, or returns an empty string."""
        shared = [values for values in self._values.values() if len(values) > 1]
        usual = mode(map(len, shared)) if shared else 0
        steps = [values for values in shared if len(values) == usual]
        if len(steps) < _MIN_STEPS or self._turns < _MIN_TURNS:
            return ""
        # A few steps measure the noise badly, so a short run must show more.
        sigmas = _SIGMAS * (1 + _MIN_STEPS / len(steps))

        def margin(trends: list[_Trend]) -> float:
            return sigmas * 2 * max(each.noise for each in trends) / sqrt(_window(len(steps)))

        by_position = list(map(_Trend.of, zip(*steps, strict=True)))
        best = max(by_position, key=lambda each: each.fall)
        pairs = [(each, best) for each in by_position if each.lags(best, margin(by_position))]
        # Runs may write in any order. Sorting also parts mere noise into curves, but leaves no wide gap between them.
        by_size = list(map(_Trend.of, zip(*map(sorted, steps), strict=True)))
        for low, high in pairwise(by_size):
            if high.end - low.end > sigmas * max(low.noise, high.noise):
                pairs += [(one, other) for one, other in permutations((low, high)) if one.lags(other, margin(by_size))]
        return next((f"one goes {better}, and another {worse}" for worse, better in pairs), "")
