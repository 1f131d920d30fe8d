"""Compares one series with its band, value by value, and decides when it has left the band."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import exp, inf, log

from farm.model.curve import Curve
from farm.series.band import DENSE, Band

# Outliers are clipped to this many band widths, so one value cannot fail a window.
_CLIP = 1.5
# A series is looked at after every value, and healthy runs fall behind for a while and then catch up. So before
# the end, the threshold is raised by this share of the width that noise gives it.
_EARLY_MARGIN = 0.75
# That pays for a closer look at the end of a sparse series: the threshold falls by this share, or one floor at most.
_FINAL_DISCOUNT = 0.4
# A last value that is judged alone needs this margin, since no other value confirms it.
_ALONE_MARGIN = 0.2
_LASTING_SPIKE = 8
_BLOCK = 4


@dataclass(frozen=True)
class Side:
    """How a deviation in one direction is judged."""

    slack: float = 1.0
    """The band is this many times as wide."""
    share: float = 0.0
    """The band is at least this share of the value."""


@dataclass(frozen=True)
class Departure:
    step: int
    value: float
    expected: float
    allowed: float
    """The distance from `expected` that would have passed, on the side where the series left the band."""
    bounds: tuple[float, float]
    values: int
    """How many values, ending with this one, were out of the band together."""
    share: float = 0.0
    """Their mean deviation, as a share of what was expected."""


class BandDetector:
    def __init__(self, band: Band, above: Side | None, below: Side | None) -> None:
        self.band, self.compared = band, 0
        self._sides = {1: above, -1: below}
        self._dense = len(band.steps) >= DENSE
        # A dense series' windows advance a block at a time, which is cheaper and adds little delay.
        self._block = _BLOCK if self._dense else 1
        self._windows = [(window, shares) for window, shares in band.shrink.items() if window > 1]
        self._units = list(map(max, band.limit, band.floor))
        # Running totals of the deviation and the floor, in band widths, and of the relative deviation.
        self._score = self._floors = self._shares = 0.0
        self._totals = deque([(0.0, 0.0, 0.0)], maxlen=max(band.shrink) // self._block + 1)
        self._step, self._index, self._on_grid = -1, -1, False
        self._sum, self._count = 0.0, 0
        self._streak, self._shares_before_streak = 0, 0.0
        self._last: Departure | None = None
        self._last_value: Departure | None = None
        """Set if the latest value of a sparse series would fail as its last one."""
        self._last_windows: Callable[[], Departure | None] = lambda: None
        self._alone = 1 + _ALONE_MARGIN * (len(band.steps) > 1)
        self._discount = 0.0 if self._dense else _FINAL_DISCOUNT

    @property
    def outside(self) -> bool:
        """True if the latest value is outside the band."""
        return self._streak != 0 or self._last_value is not None

    def add(self, step: int, value: float) -> Departure | None:
        band, index = self.band, self._index + 1
        if step <= self._step or index >= len(band.steps):
            return None
        self._step = step
        point = (log(value) if value > 0 else -700.0) if band.logarithmic else value
        if band.steps[index] == step and not self._count:
            self._index, self._on_grid = index, True
            expected, floor, unit = band.centre[index], band.floor[index], self._units[index]
        elif aligned := self._align(step, index, point):
            index, expected, floor = aligned
            unit = max(band.limit[index], floor)
        else:
            return None
        self.compared += 1
        score = (point - expected) / unit
        self._last_value = None
        if not -1 <= score <= 1 or self._streak:
            self._follow_streak(step, value, expected, score * unit, unit + _EARLY_MARGIN * band.limit[index])
            self._judge_alone(step, value, expected, score * unit, max(floor, self._alone * band.limit[index]))
            score = max(-_CLIP, min(score, _CLIP))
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
        judge_windows = partial(self._judge_windows, step, value, expected, index, unit, 1 if score > 0 else -1)
        self._last_windows = partial(judge_windows, is_final=True)
        return judge_windows(is_final=False)

    def _align(self, step: int, index: int, point: float) -> tuple[int, float, float] | None:
        """Returns the index, expected value and floor, for a run that logs at other steps than past runs did."""
        band, previous = self.band, self._index
        self._sum, self._count = self._sum + point, self._count + 1
        if step < band.steps[index] and (self._on_grid or index == 0):
            return None
        if (index := bisect_left(band.steps, step, index)) >= len(band.steps):
            return None
        own_mean, own_count = self._sum / self._count, self._count
        self._on_grid = band.steps[index] == step
        self._index, self._sum, self._count = index - (not self._on_grid), 0.0, 0
        expected, floor = band.centre[index], band.floor[index]
        if not self._on_grid:
            along = (band.steps[index] - step) / (band.steps[index] - band.steps[index - 1])
            expected += along * (band.centre[index - 1] - expected)
            floor += 2 * max(band.bend[index], band.bend[index - 1])
        # The sparser of the two logs may print the mean since its previous line.
        as_mean = expected
        if own_count > 1:
            as_mean = expected + point - own_mean
        elif index - previous > 1:
            as_mean = sum(band.centre[previous + 1 : index + 1]) / (index - previous)
        return index, min(expected, as_mean, key=lambda each: abs(point - each)), floor

    def _allowed(self, side: Side, distance: float, expected: float) -> float:
        return max(side.slack * distance, side.share * (1.0 if self.band.logarithmic else abs(expected)))

    def _follow_streak(self, step: int, value: float, expected: float, deviation: float, width: float) -> None:
        sign = 1 if deviation > 0 else -1
        side = self._sides[sign]
        if side is None or abs(deviation) <= (allowed := self._allowed(side, width, expected)):
            self._streak, self._last = 0, None
            return
        if self._streak * sign <= 0:
            self._streak, self._shares_before_streak = 0, self._shares
        self._streak += sign
        self._last = self._departure(step, value, expected, sign * allowed, abs(self._streak))

    def _judge_alone(self, step: int, value: float, expected: float, deviation: float, width: float) -> None:
        sign = 1 if deviation > 0 else -1
        side = self._sides[sign]
        if side is not None and abs(deviation) > (allowed := self._allowed(side, width, expected)):
            share = deviation if self.band.logarithmic else deviation / (abs(expected) or inf)
            self._last_value = self._with_share(self._departure(step, value, expected, sign * allowed, 1), share)

    def _streak_needed(self, noisy: bool) -> int:
        if self.band.exact and not noisy:
            return 1
        if not self._dense:
            return 2
        # Noisy training has spikes that last a few steps and recover.
        return _LASTING_SPIKE if noisy and 0 < self._streak < self.compared else 3

    def _judge_windows(
        self, step: int, value: float, expected: float, index: int, unit: float, sign: int, is_final: bool
    ) -> Departure | None:
        side, totals, limit = self._sides[sign], self._totals, self.band.limit[index] / unit
        if side is None:
            return None
        for window, shrink in self._windows:
            if window > self.compared:
                break
            score, floors, shares = totals[-1 - window // self._block]
            mean = sign * (self._score - score) / window
            if mean <= (1 - self._discount * is_final) * shrink[index] * limit or (
                window < 2 * _LASTING_SPIKE and self._dense and limit == 1
            ):
                continue
            noise, floor = shrink[index] * limit, (self._floors - floors) / window
            if is_final:
                threshold = max(noise - min(self._discount * noise, floor), floor)
            else:
                threshold = max(noise, floor) + _EARLY_MARGIN * noise
            if mean <= side.slack * threshold or sign * (self._shares - shares) / window <= side.share:
                continue
            each = (sign * (totals[-i][0] - totals[-i - 1][0]) for i in range(1, window + 1))
            # Noise has heavy tails, so in a sparse series each value must be beyond the threshold, not only their mean.
            if self._dense or min(each) > threshold:
                found = self._departure(
                    step, value, expected, sign * self._allowed(side, threshold * unit, expected), window
                )
                return self._with_share(found, self._shares - shares)
        return None

    def _departure(self, step: int, value: float, expected: float, allowed: float, values: int) -> Departure:
        low, high = expected - abs(allowed), expected + abs(allowed)
        if self.band.logarithmic:
            low, expected, high = (exp(min(each, 700)) for each in (low, expected, high))
        return Departure(step, value, expected, high - expected if allowed > 0 else expected - low, (low, high), values)

    def _with_share(self, found: Departure | None, total: float) -> Departure | None:
        share = total / found.values if found else 0.0
        return found and replace(found, share=exp(min(share, 700)) - 1 if self.band.logarithmic else share)

    def fits(self, curve: Curve) -> bool:
        """Judges a whole curve. True if it shares steps with the band and stays inside it."""
        # A lone value, such as a final score, is compared whatever step it came at.
        steps = self.band.steps if len(self.band.steps) == 1 == len(curve.steps) else curve.steps
        return not any(map(self.add, steps, curve.values)) and not self.close() and self.compared > 0

    def close(self) -> Departure | None:
        """Takes the final look. The last value of a sparse series has none to confirm it, so it is judged alone."""
        is_last = not self._dense and self._step >= self.band.steps[-1]
        return self._last_windows() or (self._last_value if is_last else None)
