"""Finds where a number that is measured once a run has stepped or drifted.

PELT, from ruptures, cuts the values into flat segments. It sees a slope as a staircase, so each run of cuts in one
direction is then fitted with a ramp between two levels. A step is a ramp that takes one run.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
MIN_VALUES = 6
_MIN_SEGMENT = 3
# A cut must explain this many variances of the noise, and more while the noise is known from few values.
_PENALTY, _FEW = 25, 15
# A start is plausible if its fit is within this many variances of the best one's.
_PLAUSIBLE = 8
# A better level is the one to keep only once it has lasted this many runs, since a few runs may have been lucky.
_SETTLED = 10
_MAX_CORRELATION, _MAX_ROUNDS = 0.9, 6
# Noise that wanders looks like a change, and the fit then hides its correlation. A change of under `_LARGE` times the
# least one can wait for more runs, so it must stand even if the correlation is `_DOUBT` standard errors higher.
_DOUBT, _LARGE = 3, 2


@dataclass(frozen=True, kw_only=True)
class Change:
    """Positions are indexes into the values."""

    start: int
    """The likeliest first value that differs."""
    earliest: int
    """With `latest`, the range in which the start plausibly lies. It is at least 1."""
    latest: int
    end: int
    """The first value at the new level, or the last value if it is still moving."""
    before: float
    after: float

    @property
    def is_gradual(self) -> bool:
        return self.end > self.start

    @property
    def share(self) -> float:
        """The signed size, as a share of the level before."""
        return (self.after - self.before) / (abs(self.before) or abs(self.after) or 1)


def find_changes(values: Sequence[float], least: float) -> list[Change]:
    """The changes that stand out from the noise and exceed the share `least` of the level, oldest first."""
    changes, noise = _all_changes(values, least)
    return [each for each in changes if _matters(each, least, noise)]


def find_worsening(values: Sequence[float], least: float, sign: int) -> Change | None:
    """All that the latest level has lost since the best settled one, as one change. `sign` is 1 if higher is worse."""
    changes, noise = _all_changes(values, least)
    totals = [
        replace(change, end=changes[-1].end, after=changes[-1].after)
        for index, change in enumerate(changes)
        if sign * change.share > 0 and (not index or change.start - changes[index - 1].end >= _SETTLED)
    ]
    worst = max(totals, key=lambda each: sign * (each.after - each.before), default=None)
    if worst is None or sign * worst.share <= 0 or not _matters(worst, least, noise):
        return None
    # The level takes a few runs to follow a fix, but the run that has the fix must not be blamed.
    is_back = sign * (values[-1] - worst.before) < sign * (worst.after - worst.before) / 4
    return None if is_back else worst


def _matters(change: Change, least: float, noise: float) -> bool:
    return abs(change.after - change.before) > max(least * abs(change.before), 2 * noise)


def _all_changes(values: Sequence[float], least: float) -> tuple[list[Change], float]:
    """Returns the changes of any size, and the standard deviation of the noise."""
    scale = max(map(abs, values), default=0.0)
    if len(values) < MIN_VALUES or not scale:
        return [], 0.0
    scaled = np.asarray(values) / scale
    places = _independent(scaled)
    scaled = scaled[places]
    centre, floor = float(np.median(scaled)), least * float(np.median(np.abs(scaled)))
    if len(scaled) < MIN_VALUES or np.ptp(scaled) <= floor / 2:
        return [], 0.0
    # Imported here because it is slow to load, as is ruptures, and a job that repeats closely needs neither.
    from scipy.ndimage import median_filter

    noise = max(_noise(scaled), floor / 25, 1e-6)
    # One or two odd runs are no change, so they are pulled towards their neighbours.
    usual, reach = median_filter(scaled, 7, mode="mirror"), max(3 * noise, floor / 2)
    signal = np.clip(scaled, usual - reach, usual + reach) - centre
    for _ in range(_MAX_ROUNDS):
        ramps = _segment(signal / noise, floor / noise)
        unit, noise = noise, _lasting_noise(signal / noise, ramps) * noise
        if not ramps or noise < 1.1 * unit:
            break
    if ramps and all(abs(each.after - each.before) * unit < _LARGE * floor for each in ramps):
        noise = _lasting_noise(signal / unit, ramps, _DOUBT / len(signal) ** 0.5) * unit
        ramps = ramps if _segment(signal / noise, floor / noise) else []
    changes = [
        Change(
            **{name: places[getattr(ramp, name)] for name in ("start", "earliest", "latest", "end")},
            **{name: (getattr(ramp, name) * unit + centre) * scale for name in ("before", "after")},
        )
        for ramp in ramps
    ]
    return changes, unit * scale


def _independent(values: Array) -> list[int]:
    """A seeded job repeats its value until a commit changes the rounding. Such repeats are one draw of its noise."""
    differences = np.diff(values)
    if np.count_nonzero(differences) < 3 or not differences.min() < 0 < differences.max():
        return list(range(len(values)))
    return [0, *(int(index) + 1 for index in np.flatnonzero(differences))]


def _segment(signal: Array, floor: float) -> list[Change]:
    """`signal` and `floor` are in standard deviations of the noise."""
    from ruptures import KernelCPD

    penalty = _PENALTY * (1 + _FEW / len(signal))
    edges = [0, *map(int, KernelCPD("linear", min_size=_MIN_SEGMENT).fit_predict(signal, pen=penalty))]
    rises = np.diff([signal[start:end].mean() for start, end in pairwise(edges)]) > 0
    groups = (list(cuts) for _, cuts in groupby(range(len(rises)), key=lambda cut: rises[cut]))
    return [ramp for cuts in groups for ramp in _ramps(signal, edges[cuts[0] : cuts[-1] + 3], penalty, floor)]


def _lasting_noise(signal: Array, ramps: list[Change], doubt: float = 0) -> float:
    """What the ramps leave unexplained. It counts for more if neighbours share it, since a mean then keeps it."""
    if not ramps:
        return 1.0
    knots = sorted(knot for each in ramps for knot in ((each.start - 1, each.before), (each.end, each.after)))
    rest = signal - np.interp(np.arange(len(signal)), *np.transpose(knots))
    shared = float(np.clip(rest[1:] @ rest[:-1] / (rest @ rest or 1) + doubt, 0, _MAX_CORRELATION))
    return float(np.sqrt(np.mean(rest**2) * (1 + shared) / (1 - shared)))


def _noise(values: Array) -> float:
    """The standard deviation from one run to the next. Neither a steady slope nor a few jumps add much to it."""
    differences = np.diff(values)
    distances = np.abs(differences - np.median(differences))
    cap = 3 * np.quantile(distances, 0.75, method="lower")
    return float(np.sqrt(np.mean(np.minimum(distances, cap) ** 2) / 2))


def _ramps(signal: Array, edges: list[int], penalty: float, floor: float) -> list[Change]:
    """One ramp over the segments between these edges if it fits them, or else several."""
    ramp, error = _fit_ramp(signal, edges[0], edges[-1])
    segments = [signal[start:end] for start, end in pairwise(edges)]
    as_steps = sum(float(each.var()) * len(each) for each in segments) + penalty * (len(edges) - 3)
    # Steps that are each too small to report may add up.
    are_small = np.abs(np.diff([each.mean() for each in segments])).max() <= floor
    if len(edges) == 3 or error <= as_steps or are_small:
        return [ramp]
    pause = max(range(1, len(segments) - 1), key=lambda index: len(segments[index]))
    return _ramps(signal, edges[: pause + 2], penalty, floor) + _ramps(signal, edges[pause:], penalty, floor)


def _fit_ramp(signal: Array, low: int, high: int) -> tuple[Change, float]:
    """Tries every start and end by least squares. Returns the best ramp and its squared error."""
    mean, count = float(signal[low:high].mean()), high - low
    values = signal[low:high] - mean
    # A ramp is the mean of the steps at each of its runs, so its product with the values comes from two running sums.
    sums = np.concatenate([[0.0], np.cumsum(np.cumsum(values[::-1])[::-1])])
    starts, ends = np.triu_indices(count - 1)
    starts, ends = starts + 1, ends + 1
    width, rest = ends - starts + 1.0, count - 1.0 - ends
    product = (sums[ends + 1] - sums[starts]) / width
    total = (width + 1) / 2 + rest
    spread = (width + 1) * (2 * width + 1) / (6 * width) + rest - total**2 / count
    explained = product**2 / spread
    # A step is the simpler story, so a slope must fit clearly better.
    best = int(np.argmax(explained - _PLAUSIBLE * (width > 1)))
    error = max(float(values @ values - explained[best]), 0.0)
    # The noise is 1 by the choice of unit, unless the fit shows it to be larger, or next to nothing.
    variance = max(error / count, min(10 * error / count, 1))
    plausible = starts[explained >= explained.max() - _PLAUSIBLE * variance]
    size, start = float(product[best] / spread[best]), int(starts[best])
    before = mean - size * float(total[best]) / count
    earliest, latest = low + min(int(plausible.min()), start), low + max(int(plausible.max()), start)
    end = low + int(ends[best])
    return Change(
        start=low + start, earliest=earliest, latest=latest, end=end, before=before, after=before + size
    ), error


def comparable(shapes: Sequence[Hashable]) -> list[list[int]]:
    """Groups the indexes of runs by their length and logging interval, since either moves the mean of a curve's end.

    Runs that nearly all differ, as with early stopping, stay together. Their length is then part of the noise.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(index)
    varies = len(groups) > 2 and 2 * sum(one != other for one, other in pairwise(shapes)) > len(shapes)
    return [list(range(len(shapes)))] if varies else list(groups.values())
