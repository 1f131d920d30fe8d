"""What a series should be at each step, and how far from that a healthy run may stray. See docs/baseline.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farm.model.context import MIN_RUNS
from farm.model.curve import Curve
from farm.series.precision import Precision

WINDOWS = (1, 4, 8, 16, 64, 256)
DENSE = 50
"""From this many points on, a series is dense."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ToleranceFloor:
    """What passes however alike the past runs are."""

    share: float
    """Of the value."""
    share_of_peak: float = 0.0
    last_digit: bool = True
    logarithmic: bool = False


@dataclass
class Band:
    """Lists have one entry for each of `steps`. With `logarithmic`, values are logarithms."""

    runs: int
    logarithmic: bool
    steps: list[int]
    centre: list[float]
    limit: list[float]
    """How far one value may be from the centre."""
    floor: list[float]
    bend: list[float]
    """The error of reading between this point and its neighbours."""
    shrink: dict[int, list[float]]
    """For each window, the share of `limit` that a mean over so many values may use."""


def learn_band(
    level: Sequence[Curve],
    spreads: Sequence[Sequence[Curve]],
    tolerance_floor: ToleranceFloor,
    *,
    sigmas: float,
    reach: int = -1,
    detrend: bool = False,
) -> Band | None:
    """The mean of `level`, with the spread inside each of `spreads`. Up to step `reach`, one run sets the level."""
    if not level or not any(len(group) > 1 for group in spreads):
        return None
    grid = np.array(max(reversed(level), key=lambda curve: curve.steps[-1]).steps, dtype=float)
    everything = [*level, *(curve for group in spreads for curve in group)]
    logarithmic = tolerance_floor.logarithmic and all(min(curve.values) > 0 for curve in everything)
    with np.errstate(all="ignore"):
        centre, count = _mean(_table(level, grid, logarithmic))
        parts = [
            _deviations(_table(group, grid, logarithmic), centre, logarithmic, detrend) for group in spreads if group
        ]
        freedom = sum(part[1] for part in parts)
        usable = (np.asarray(freedom) >= (1 if detrend else MIN_RUNS - 1)) & np.isfinite(centre)
        usable &= (count >= MIN_RUNS) | (grid <= reach)
        if not usable.any():
            return None
        deviations = np.vstack([part[0] for part in parts])[:, usable]
        grid, centre, count, freedom = grid[usable], centre[usable], count[usable], np.asarray(freedom)[usable]
        floor = _floor(centre, level[-1], tolerance_floor, logarithmic)
        spread = _spread(deviations, freedom)
        scores = deviations / np.maximum(spread, 1e-300)
        shrink = {window: _shrink(scores, freedom, window) for window in WINDOWS if window <= len(grid)}
        # Where a run's deviations come and go, neighbouring steps add evidence of the spread.
        independent = np.clip(1 / np.mean(shrink[min(max(shrink), 16)] ** 2), 1, 4) if len(grid) >= 4 else 1
        limit = _student(sigmas, np.maximum(freedom * independent, 2)) * np.sqrt(1 + 1 / count) * spread
        bend = np.abs(np.diff(centre, 2)) if len(grid) > 2 else np.abs(np.diff(centre, prepend=0))[-1:]
        bend = _pool(np.resize(np.pad(bend, 1, mode="edge"), len(grid)) ** 2, 1) ** 0.5
    return Band(
        runs=len(level),
        logarithmic=logarithmic,
        steps=grid.astype(int).tolist(),
        centre=centre.tolist(),
        limit=np.maximum(limit, 1e-300).tolist(),
        floor=floor.tolist(),
        bend=bend.tolist(),
        shrink={window: shares.tolist() for window, shares in shrink.items()},
    )


def _table(curves: Sequence[Curve], grid: Floats, logarithmic: bool) -> Floats:
    """A row a run, NaN outside the steps that it reached."""
    rows = []
    for curve in curves:
        values = np.log(curve.values) if logarithmic else np.array(curve.values)
        if len(grid) == 1 == len(values):
            rows.append(values)
        else:
            rows.append(np.interp(grid, curve.steps, values, left=np.nan, right=np.nan))
    return np.array(rows)


def _mean(table: Floats) -> tuple[Floats, Floats]:
    count = np.isfinite(table).sum(axis=0).astype(float)
    return np.nansum(table, axis=0) / count, count


def _deviations(table: Floats, centre: Floats, logarithmic: bool, detrend: bool) -> tuple[Floats, Floats]:
    """Each run's distance from its group, and the degrees of freedom at each step."""
    mean, count = _mean(table)
    deviations = np.nan_to_num(table - mean)
    if detrend:
        order = np.where(np.isfinite(table), np.arange(len(table))[:, None], np.nan)
        order = np.nan_to_num(order - _mean(order)[0])
        deviations -= order * np.nan_to_num((order * deviations).sum(axis=0) / (order**2).sum(axis=0))
    shared = np.isfinite(mean) & np.isfinite(centre)
    if not logarithmic and np.abs(mean[shared]).sum() > 0:
        # An accepted level above the old one brings more noise with it.
        deviations *= max(np.abs(centre[shared]).sum() / np.abs(mean[shared]).sum(), 1)
    return deviations, np.maximum(count - 1 - detrend, 0)


def _pool(values: Floats, reach: int) -> Floats:
    kernel = np.ones(2 * reach + 1)
    total = np.convolve(values, kernel)[reach : reach + len(values)]
    return np.asarray(total / np.convolve(np.ones(len(values)), kernel)[reach : reach + len(values)])


def _spread(deviations: Floats, freedom: Floats) -> Floats:
    variance = (deviations**2).sum(axis=0) / freedom
    # Pooling standard deviations keeps the wild first steps from swamping their neighbours.
    pooled = _pool(np.sqrt(variance), 1 if len(variance) < DENSE else 8) * (1 + 1 / (4 * freedom))
    return np.asarray(np.maximum(pooled, 0.8 * np.sqrt(variance)))


def _shrink(scores: Floats, freedom: Floats, window: int) -> Floats:
    """How much a mean over `window` values scatters, beside one value: 1 where a run is off as a whole."""
    if window == 1:
        return np.ones(scores.shape[1])
    sums = np.cumsum(scores, axis=1)
    sums[:, window:] -= sums[:, :-window].copy()
    means = sums / np.minimum(np.arange(1, scores.shape[1] + 1), window)
    measured = np.sqrt(_pool((means**2).sum(axis=0) / freedom, max(4 * window, 16)))
    # Few runs may by chance hide an offset that whole runs have.
    return np.clip(measured, np.maximum(window**-0.5, 0.6 / np.sqrt(freedom)), 1)


def _student(sigmas: float, freedom: Floats) -> Floats:
    """Student's t at the tail of a normal `sigmas`, by a closed-form approximation."""
    return np.asarray(np.sqrt(freedom * np.expm1(sigmas**2 * (freedom - 1.5) / (freedom - 1) ** 2)))


def _floor(centre: Floats, sample: Curve, tolerance_floor: ToleranceFloor, logarithmic: bool) -> Floats:
    values = np.exp(centre) if logarithmic else np.abs(centre)
    floor = np.maximum(tolerance_floor.share * values, tolerance_floor.share_of_peak * np.quantile(values, 0.95))
    if tolerance_floor.last_digit:
        precision = Precision(sample.values)
        floor = np.maximum(floor, [1.001 * precision.last_digit(value) for value in values.tolist()])
    return np.asarray(np.log1p(floor / values) if logarithmic else np.maximum(floor, 1e-12 * (values.max() or 1)))
