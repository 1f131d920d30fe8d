"""Follows one series through its band, and says when the evidence against it is enough."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace
from math import exp, inf, log

from farm.series.band import DENSE, Band

# One wild value may add no more than this many limits to a window's mean.
_CAP = 1.5
# In a sparse series, each value of a window must be this far towards the bar.
_EACH = 0.6
_LASTING_SPIKE = 8
_BLOCK = 4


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
    share: float = 0.0
    """Their mean deviation, as a share of what was expected."""


class BandDetector:
    def __init__(self, band: Band, above: Side | None, below: Side | None) -> None:
        self.band, self.compared = band, 0
        self._sides = {1: above, -1: below}
        self._dense = len(band.steps) >= DENSE
        # A dense series' windows move on a block at a time, which costs a fraction and delays little.
        self._block = _BLOCK if self._dense else 1
        self._windows = [(window, shares) for window, shares in band.shrink.items() if window > 1]
        self._units = list(map(max, band.limit, band.floor))
        # Running totals of the deviation and of the floor, both in units, and of the deviation's share.
        self._score = self._floors = self._shares = 0.0
        self._totals = deque([(0.0, 0.0, 0.0)], maxlen=max(band.shrink) // self._block + 1)
        self._step, self._index, self._hit = -1, -1, False
        self._sum, self._count = 0.0, 0
        self._streak, self._shares_before_streak = 0, 0.0
        self._last: Departure | None = None

    @property
    def outside(self) -> bool:
        """The latest value is."""
        return self._streak != 0

    def add(self, step: int, value: float) -> Departure | None:
        band, index = self.band, self._index + 1
        if step <= self._step or index >= len(band.steps):
            return None
        self._step = step
        point = (log(value) if value > 0 else -700.0) if band.logarithmic else value
        if band.steps[index] == step and not self._count:
            self._index, self._hit = index, True
            expected, floor, unit = band.centre[index], band.floor[index], self._units[index]
        elif placed := self._place(step, index, point):
            index, expected, floor = placed
            unit = max(band.limit[index], floor)
        else:
            return None
        self.compared += 1
        score = (point - expected) / unit
        if not -1 <= score <= 1 or self._streak:
            self._follow_streak(step, value, expected, score, unit)
            score = max(-_CAP, min(score, _CAP))
        self._score += score
        self._floors += floor / unit
        self._shares += point - expected if band.logarithmic else (point - expected) / (abs(expected) or inf)
        if self._streak:
            self._last = self._with_share(self._last, self._shares - self._shares_before_streak)
            if abs(self._streak) >= self._streak_needed(band.limit[index] > floor):
                return self._last
        if self.compared % self._block:
            return None
        self._totals.append((self._score, self._floors, self._shares))
        return self._judge_windows(step, value, expected, index, unit, 1 if score > 0 else -1)

    def _place(self, step: int, index: int, point: float) -> tuple[int, float, float] | None:
        """For a run that logs at other steps than the past did: the index, the value expected and the floor."""
        band, previous = self.band, self._index
        self._sum, self._count = self._sum + point, self._count + 1
        if step < band.steps[index] and (self._hit or index == 0):
            return None
        if (index := bisect_left(band.steps, step, index)) >= len(band.steps):
            return None
        own_mean, own_count = self._sum / self._count, self._count
        self._hit = band.steps[index] == step
        self._index, self._sum, self._count = index - (not self._hit), 0.0, 0
        expected, floor = band.centre[index], band.floor[index]
        if not self._hit:
            along = (band.steps[index] - step) / (band.steps[index] - band.steps[index - 1])
            expected += along * (band.centre[index - 1] - expected)
            floor += 2 * max(band.bend[index], band.bend[index - 1])
        # The sparser log may hold the mean since its line before.
        if own_count > 1:
            expected = _nearest(point, expected, expected + point - own_mean)
        elif index - previous > 1:
            passed = band.centre[previous + 1 : index + 1]
            expected = _nearest(point, expected, sum(passed) / len(passed))
        return index, expected, floor

    def _allowed(self, side: Side, distance: float, expected: float) -> float:
        return max(side.slack * distance, side.share * (1.0 if self.band.logarithmic else abs(expected)))

    def _follow_streak(self, step: int, value: float, expected: float, score: float, unit: float) -> None:
        sign = 1 if score > 0 else -1
        side = self._sides[sign]
        if side is None or abs(score) * unit <= (allowed := self._allowed(side, unit, expected)):
            self._streak, self._last = 0, None
            return
        if self._streak * sign <= 0:
            self._streak, self._shares_before_streak = 0, self._shares
        self._streak += sign
        self._last = self._departure(step, value, expected, sign * allowed, abs(self._streak))

    def _streak_needed(self, noisy: bool) -> int:
        if not self._dense:
            return 2
        # Noisy training has spikes that last a few steps and recover.
        return _LASTING_SPIKE if noisy and 0 < self._streak < self.compared else 3

    def _judge_windows(
        self, step: int, value: float, expected: float, index: int, unit: float, sign: int
    ) -> Departure | None:
        side, totals, limit = self._sides[sign], self._totals, self.band.limit[index] / unit
        if side is None:
            return None
        for window, shrink in self._windows:
            if window > self.compared:
                break
            score, floors, shares = totals[-1 - window // self._block]
            mean = sign * (self._score - score) / window
            if mean <= shrink[index] * limit or (window < 2 * _LASTING_SPIKE and self._dense and limit == 1):
                continue
            bar = max(shrink[index] * limit, (self._floors - floors) / window)
            if mean <= side.slack * bar or sign * (self._shares - shares) / window <= side.share:
                continue
            each = (sign * (totals[-i][0] - totals[-i - 1][0]) for i in range(1, window + 1))
            if self._dense or min(each) > _EACH * bar:
                found = self._departure(step, value, expected, sign * self._allowed(side, bar * unit, expected), window)
                return self._with_share(found, self._shares - shares)
        return None

    def _departure(self, step: int, value: float, expected: float, allowed: float, values: int) -> Departure:
        if self.band.logarithmic:
            expected = exp(expected)
            allowed = expected * (exp(min(allowed, 700)) - 1)
        return Departure(step, value, expected, abs(allowed), values)

    def _with_share(self, found: Departure | None, total: float) -> Departure | None:
        share = total / found.values if found else 0.0
        return found and replace(found, share=exp(min(share, 700)) - 1 if self.band.logarithmic else share)

    def close(self) -> Departure | None:
        """The last value of a sparse series has no later one to confirm it, and stands alone."""
        return self._last if not self._dense and self._step >= self.band.steps[-1] else None


def _nearest(point: float, one: float, other: float) -> float:
    return one if abs(point - one) <= abs(point - other) else other
