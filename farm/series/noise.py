"""How far apart two runs of the same training may be when they see other batches."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from math import sqrt
from statistics import fmean, median

from farm.model.curve import Curve

_SIGMAS = 4.0
# Two runs also drift apart, which no window averages away. These are shares of the noise and of the loss.
_DRIFT_OF_NOISE, _DRIFT_OF_LEVEL, _EVAL_DRIFT_OF_LEVEL = 1.0, 0.02, 0.1
_MARGIN = 10


def noise_between(curve: Curve, first: int, last: int) -> float:
    """The curve's scatter from step `first` to `last`, and in a few values on either side."""
    low, high = max(bisect_left(curve.steps, first) - _MARGIN, 0), bisect_right(curve.steps, last) + _MARGIN
    values = curve.values[low:high]
    if len(values) < 4:
        return max(values) - min(values)
    half = len(values) // 2
    slope = median(later - earlier for earlier, later in zip(values, values[half:], strict=False)) / half
    residuals = [value - slope * index for index, value in enumerate(values)]
    centre = median(residuals)
    distances = [abs(each - centre) for each in residuals]
    # One spike, or the steep start of training, must not excuse everything near it.
    cap = 5 * (median(distances) or fmean(distances))
    return sqrt(fmean(min(each, cap, 1e150) ** 2 for each in distances))


def allowed_rise(curve: Curve, steps: list[int], level: float) -> float:
    """How far another run's median loss over these steps may be above the curve's, which is `level`."""
    noise = noise_between(curve, steps[0], steps[-1])
    return noise * (_SIGMAS * sqrt(2 / len(steps)) + _DRIFT_OF_NOISE) + _DRIFT_OF_LEVEL * abs(level)


def allowed_eval_rise(curve: Curve, step: int, training_noise: float) -> float:
    """Evaluations are too few to measure their own noise, so their nearest changes and training's noise stand in."""
    at = bisect_left(curve.steps, step)
    change = max((abs(a - b) for a, b in pairwise(curve.values[max(at - 2, 0) : at + 3])), default=0.0)
    return change + _SIGMAS * training_noise + _EVAL_DRIFT_OF_LEVEL * abs(curve.values[at])
