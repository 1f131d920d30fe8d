"""Follows one series through its band, and says when the evidence against it is enough."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from math import exp, log

from farm.series.band import DENSE, Band

# One wild value may add no more than this many limits to a window's mean.
_CAP = 1.5
# In a sparse series, each value of a window must be this far towards the bar.
_EACH = 0.6
_LASTING_SPIKE = 8


@dataclass(frozen=True)
class Side:
    """How a deviation in one direction is judged."""

    slack: float = 1.0
    """The band is this many times as wide."""
    share: float = 0.0
    """And at least this share of the value."""


@dataclass(frozen=True)
class Departure:
    step: int
    value: float
    expected: float
    allowed: float
    """As a distance from `expected`."""
    values: int
    """How many, up to this one, the evidence rests on."""
    share: float
    """Their mean deviation, as a share of what was expected."""


class Drift:
    def __init__(self, band: Band, above: Side | None, below: Side | None) -> None:
        self.band, self.compared = band, 0
        self._sides = {1: above, -1: below}
        self._dense = len(band.steps) >= DENSE
        self._windows = [(window, shares) for window, shares in band.shrink.items() if window > 1]
        # Running totals of the deviation, of the floor (both in limits) and of the deviation's share.
        self._totals: deque[tuple[float, float, float]] = deque([(0.0, 0.0, 0.0)], maxlen=max(band.shrink) + 1)
        self._step, self._index, self._hit = -1, -1, False
        self._sum, self._count = 0.0, 0
        self._streak = 0
        self._last: Departure | None = None

    @property
    def outside(self) -> bool:
        """The latest value is."""
        return self._streak != 0

    def add(self, step: int, value: float) -> Departure | None:
        band = self.band
        if step <= self._step:
            return None
        self._step = step
        point = (log(value) if value > 0 else -700.0) if band.logarithmic else value
        self._sum, self._count = self._sum + point, self._count + 1
        index = self._index + 1
        if index >= len(band.steps):
            return None
        if band.steps[index] != step:
            if step < band.steps[index] and (self._hit or index == 0):
                return None
            index = bisect_left(band.steps, step, index)
            if index >= len(band.steps):
                return None
        expected, floor = self._expectation(step, index, point)
        return self._judge(step, value, point - expected, expected, index, floor)

    def _expectation(self, step: int, index: int, point: float) -> tuple[float, float]:
        band = self.band
        previous, own_mean, own_count = self._index, self._sum / self._count, self._count
        self._hit = band.steps[index] == step
        self._index, self._sum, self._count = index - (not self._hit), 0.0, 0
        expected, floor = band.centre[index], band.floor[index]
        if not self._hit:
            along = (band.steps[index] - step) / (band.steps[index] - band.steps[index - 1])
            expected += along * (band.centre[index - 1] - expected)
            floor += 2 * max(band.bend[index], band.bend[index - 1])
        # At another logging interval, the sparser log may hold the mean since its line before.
        if own_count > 1:
            expected = _nearest(point, expected, expected + point - own_mean)
        elif index - previous > 1:
            passed = band.centre[previous + 1 : index + 1]
            expected = _nearest(point, expected, sum(passed) / len(passed))
        return expected, floor

    def _judge(
        self, step: int, value: float, off: float, expected: float, index: int, floor: float
    ) -> Departure | None:
        band = self.band
        self.compared += 1
        sign = 1 if off > 0 else -1
        side, limit = self._sides[sign], band.limit[index]
        size = 1.0 if band.logarithmic else abs(expected)
        unit = max(limit, floor)
        totals = self._totals
        score, floors, shares = totals[-1]
        score += max(-_CAP, min(off / unit, _CAP))
        floors += floor / unit
        shares += off / size if size else 0.0
        totals.append((score, floors, shares))
        self._last = None
        if side is None:
            self._streak = 0
            return None
        allowed = max(side.slack * unit, side.share * size)
        self._streak = (self._streak if self._streak * sign > 0 else 0) + sign if abs(off) > allowed else 0
        if self._streak:
            self._last = self._departure(step, value, expected, allowed, min(abs(self._streak), len(totals) - 1))
            if abs(self._streak) >= self._streak_needed(sign, limit > floor):
                return self._last
        for window, shrink in self._windows:
            if window >= len(totals):
                break
            if window < _LASTING_SPIKE * 2 and self._dense and limit > floor:
                continue
            earlier = totals[-1 - window]
            mean = sign * (score - earlier[0]) / window
            bar = max(shrink[index] * limit / unit, (floors - earlier[1]) / window)
            if mean <= side.slack * bar or sign * (shares - earlier[2]) / window <= side.share:
                continue
            if (
                self._dense
                or min(sign * (totals[-i][0] - totals[-i - 1][0]) for i in range(1, window + 1)) > _EACH * bar
            ):
                return self._departure(step, value, expected, max(side.slack * bar * unit, side.share * size), window)
        return None

    def _streak_needed(self, sign: int, noisy: bool) -> int:
        if not self._dense:
            return 2
        # Noisy training has spikes that last a few steps and recover.
        return _LASTING_SPIKE if noisy and sign > 0 and abs(self._streak) < self.compared else 3

    def _departure(self, step: int, value: float, expected: float, allowed: float, values: int) -> Departure:
        share = (self._totals[-1][2] - self._totals[-1 - values][2]) / values
        if self.band.logarithmic:
            expected, share = exp(expected), exp(min(share, 700)) - 1
            allowed = expected * abs(exp(min(allowed, 700) * (1 if share > 0 else -1)) - 1)
        return Departure(step, value, expected, allowed, values, share)

    def close(self) -> Departure | None:
        """The last value of a sparse series has no later one to confirm it, and stands alone."""
        return self._last if not self._dense and self._step >= self.band.steps[-1] else None


def _nearest(point: float, one: float, other: float) -> float:
    return one if abs(point - one) <= abs(point - other) else other
