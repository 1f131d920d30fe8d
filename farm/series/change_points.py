"""Finds where a number that is measured once a run has stepped or drifted.

PELT, from ruptures, cuts the values into flat segments. It sees a slope as a staircase, so each run of cuts in one
direction is then fitted with a ramp between two levels. A step is a ramp that takes one run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray
from ruptures import KernelCPD
from scipy.ndimage import median_filter

Array = NDArray[np.float64]
MIN_VALUES = 6
_MIN_SEGMENT = 3
# A cut must explain this many variances of the noise, and more while the noise is known from few values.
_PENALTY, _FEW = 25, 15
# A start is plausible if its fit is within this many variances of the best one's.
_PLAUSIBLE = 8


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
        return (self.after - self.before) / (abs(self.before) or abs(self.after))


def find_changes(values: Sequence[float], least: float) -> list[Change]:
    """The changes that stand out from the noise and exceed the share `least` of the level, oldest first."""
    scale = max(map(abs, values), default=0.0)
    if len(values) < MIN_VALUES or max(values) / (scale or 1) - min(values) / (scale or 1) <= least / 2:
        return []
    scaled = np.asarray(values) / scale
    floor = least * float(np.median(np.abs(scaled)))
    noise = max(_noise(scaled), floor / 25, 1e-6)
    # One or two odd runs are no change, so they are pulled towards their neighbours.
    usual, reach = median_filter(scaled, 7, mode="mirror"), max(3 * noise, floor)
    centre = float(np.median(scaled))
    signal = (np.clip(scaled, usual - reach, usual + reach) - centre) / noise
    penalty = _PENALTY * (1 + _FEW / len(values))
    edges = [0, *map(int, KernelCPD("linear", min_size=_MIN_SEGMENT).fit_predict(signal, pen=penalty))]
    rises = np.diff([signal[start:end].mean() for start, end in pairwise(edges)]) > 0
    changes = []
    for _, group in groupby(range(len(rises)), key=lambda cut: rises[cut]):
        cuts = list(group)
        for ramp in _ramps(signal, edges[cuts[0] : cuts[-1] + 3], penalty, floor / noise):
            before, after = ((level * noise + centre) * scale for level in (ramp.before, ramp.after))
            if abs(after - before) > max(least * abs(before), 1.5 * noise * scale):
                changes.append(Change(**vars(ramp) | {"before": before, "after": after}))
    return changes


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
    plausible = starts[explained >= explained.max() - _PLAUSIBLE * max(error / count, 1)]
    size, start = float(product[best] / spread[best]), int(starts[best])
    before = mean - size * float(total[best]) / count
    earliest, latest = low + min(int(plausible.min()), start), low + max(int(plausible.max()), start)
    end = low + int(ends[best])
    return Change(
        start=low + start, earliest=earliest, latest=latest, end=end, before=before, after=before + size
    ), error
