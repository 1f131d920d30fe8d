"""Tells a curve's fall from its noise."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, median

MIN_VALUES = 5
_MAX_BLOCKS = 200
_LEAST_SHARE = 1e-4


def measure_fall(values: Sequence[float], sigmas: float) -> tuple[float, float, float]:
    """Returns the smoothed first and last values, and the largest fall that noise could explain."""
    size = -(-len(values) // _MAX_BLOCKS)
    # A long run is judged by block medians, whose scatter includes the noise that neighbouring steps share.
    blocks = [median(values[index : index + size]) for index in range(0, len(values) - size + 1, size)]
    noise = max(_noise(blocks), _scatter(blocks[len(blocks) // 4 :]))
    # Noise that was measured on few values is itself uncertain.
    sigmas *= 1 + 3 / len(blocks)
    quarter = max(len(blocks) // 4, 2)
    tail = _mean_without_spikes(blocks[-quarter:], noise)
    # A loss may do all its falling in its first few steps, so shorter starts are tried with a higher threshold.
    trials = []
    for count, factor in ((quarter, 1.0), (max(quarter // 4, 2), 1.4), (1, 1.8)):
        start = _mean_without_spikes(blocks[:count], noise) if count == quarter else min(blocks[:count])
        error = noise * sqrt(1 / count + 1 / quarter)
        trials.append((start, tail, max(sigmas * factor * error, _LEAST_SHARE * abs(start))))
    if size > 1:
        trials.append((min(values[:2]), tail, max(2 * sigmas * _noise(values), _LEAST_SHARE * abs(values[0]))))
    return next((trial for trial in trials if trial[0] - trial[1] > trial[2]), trials[0])


def _noise(values: Sequence[float]) -> float:
    """Estimates noise from second differences, which ignore a trend. The largest are clipped."""
    differences = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    cap = 4 * (median(differences) or fmean(differences))
    return sqrt(fmean(min(each, cap, 1e150) ** 2 for each in differences) / 6)


def _scatter(values: Sequence[float]) -> float:
    """Estimates noise around a straight line, because second differences miss slow wandering."""
    half = len(values) // 2
    slope = median(later - earlier for earlier, later in zip(values, values[half:], strict=False)) / half
    residuals = [value - slope * index for index, value in enumerate(values)]
    centre = median(residuals)
    return 1.4 * median(abs(each - centre) for each in residuals)


def _mean_without_spikes(values: Sequence[float], noise: float) -> float:
    ceiling = (median(values) if len(values) > 2 else max(values)) + 3 * noise
    return sum(min(value, ceiling) / len(values) for value in values)


def falls(values: Sequence[float], sigmas: float) -> bool:
    if len(values) < MIN_VALUES:
        return False
    start, end, needed = measure_fall(values, sigmas)
    return start - end > needed
