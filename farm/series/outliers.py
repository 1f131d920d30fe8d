"""Finds losses that a band cannot: one that is far beyond all trusted runs, and one that has turned into a constant."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import inf

from farm.model.curve import Curve
from farm.series.recorder import MAX_POINTS

Point = tuple[int, float]
# A spike is this many times the largest loss of any trusted run. Ordinary ones go back to about the first loss.
_TIMES_THE_PEAK = 10
# The first losses may be huge, so after the first tenth of the run the later peak sets a limit too.
_TIMES_THE_LATE_PEAK = 100
# If the trusted runs have spikes, the next may well be higher, so the limits rise by up to this factor.
_MAX_SPIKINESS = 3
_MIN_REPEATS = 5


def _late_from(curve: Curve) -> float:
    return curve.steps[0] + (curve.steps[-1] - curve.steps[0]) / 10


def peaks_among(dropped: Sequence[Point], curve: Curve) -> list[Point]:
    """Of the points that thinning dropped from a curve, the ones that `SpikeLimit` needs."""
    late = [point for point in dropped if point[0] >= _late_from(curve)]
    return [max(points, key=lambda point: abs(point[1])) for points in (dropped, late) if points]


def may_be_thinned(curve: Curve) -> bool:
    steps = curve.steps
    return len(steps) >= MAX_POINTS // 2 and steps[-2] - steps[-3] > steps[2] - steps[1]


class SpikeLimit:
    def __init__(self, curves: Sequence[Curve], dropped: Sequence[Point]) -> None:
        self._late_from = _late_from(max(curves, key=lambda curve: curve.steps[-1]))
        points = [*dropped, *(point for curve in curves for point in zip(curve.steps, curve.values, strict=True))]
        late = sorted(abs(value) for step, value in points if step >= self._late_from)
        self.peak, self.late_peak = max(abs(value) for _, value in points), late[-1]
        spikiness = min(late[-1] / (late[len(late) * 19 // 20] or inf), _MAX_SPIKINESS)
        self._limit = _TIMES_THE_PEAK * max(spikiness, 1) * self.peak or inf
        self._late_limit = min(self._limit, _TIMES_THE_LATE_PEAK * max(spikiness, 1) * self.late_peak or inf)

    def at(self, step: int) -> float:
        return self._late_limit if step >= self._late_from else self._limit

    def describe(self, value: float) -> tuple[float, str]:
        """The peak that the value is far beyond, and which steps that is the peak of."""
        return (self.peak, "") if abs(value) > self._limit else (self.late_peak, f" after step {self._late_from:.0f}")


class ConstantWatch:
    """Notices a series that repeats one value over steps on which every trusted run moved."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self._curves = curves
        self.since, self._step, self._value = 0, -1, inf
        self._repeats = self._most_repeats = self._changes = 0
        self._smallest_change = inf

    def add(self, step: int, value: float) -> bool:
        if step <= self._step:
            return False
        self._step = step
        if value != self._value:
            self._smallest_change = min(self._smallest_change, abs(value - self._value))
            self._most_repeats = max(self._most_repeats, self._repeats)
            self.since, self._value, self._repeats, self._changes = step, value, 1, self._changes + 1
            return False
        self._repeats += 1
        # A progress bar may show each value several times. Looking only at powers of two keeps the work small.
        is_long = self._repeats >= max(_MIN_REPEATS, 3 * self._most_repeats) and self._changes > 3
        is_due = self._repeats <= 2 * _MIN_REPEATS or self._repeats.bit_count() == 1
        return is_long and is_due and all(map(self._moved, self._curves))

    def _moved(self, curve: Curve) -> bool:
        """True if the run moved by more than rounding could hide, and never stood still for half as long."""
        values = curve.values[bisect_left(curve.steps, self.since) : bisect_right(curve.steps, self._step)]
        if len(values) < 2 or max(values) - min(values) <= 5 * self._smallest_change:
            return False
        since = curve.steps[0]
        for index in range(1, len(curve.steps)):
            if curve.values[index] != curve.values[index - 1]:
                since = curve.steps[index]
            elif 2 * (curve.steps[index] - since) >= self._step - self.since:
                return False
        return True

    def ends_on_placeholder(self) -> bool:
        """True if the last value is 0 or less, and no value of a trusted run came near that."""
        return self._value <= 0 and all(min(curve.values) > max(curve.values) / 100 > 0 for curve in self._curves)
