"""What a series should be at each step, and how far from that a healthy run may stray. See docs/baseline.md."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from farm.model.context import MIN_RUNS
from farm.model.curve import Curve
from farm.series.precision import Precision

WINDOWS = (1, 4, 8, 16, 64, 256)
DENSE = 50
"""A series with at least this many points is dense."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ToleranceFloor:
    """The change that always passes, however alike the past runs are. A `share` of 0 turns off all of it."""

    share: float
    share_of_peak: float = 0.0
    last_digit: bool = True
    logarithmic: bool = False


@dataclass
class Band:
    """Lists have one entry for each of `steps`. With `logarithmic`, values are logarithms."""

    runs: int
    logarithmic: bool
    exact: bool
    """True if there is no tolerance floor."""
    steps: list[int]
    centre: list[float]
    limit: list[float]
    """How far one value may be from the centre."""
    floor: list[float]
    bend: list[float]
    """The error of interpolating between this point and its neighbours."""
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
    """Centres a band on the mean of `level`, as wide as the runs vary within each group of `spreads`.

    Up to step `reach` one run is enough to set the centre, because it was accepted as the new normal.
    """
    if not level or not any(len(group) > 1 for group in spreads):
        return None
    grid = np.array(max(reversed(level), key=lambda curve: curve.steps[-1]).steps, dtype=float)
    everything = [*level, *(curve for group in spreads for curve in group)]
    logarithmic = tolerance_floor.logarithmic and all(min(curve.values) > 0 for curve in everything)
    with np.errstate(all="ignore"):
        centre, count = _mean(_table(level, grid, logarithmic))
        tables = [_table(group, grid, logarithmic) for group in spreads if group]
        parts = [_deviations(table, centre, logarithmic, detrend) for table in tables]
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
        # Where noise is independent from step to step, neighbouring steps add degrees of freedom.
        independent = np.clip(1 / np.mean(shrink[min(max(shrink), 16)] ** 2), 1, 4) if len(grid) >= 4 else 1
        limit = _student(sigmas, freedom * independent) * np.sqrt(1 + 1 / count) * spread
        bend = np.abs(np.diff(centre, 2)) if len(grid) > 2 else np.abs(np.diff(centre, prepend=0))[-1:]
        bend = _pool(np.resize(np.pad(bend, 1, mode="edge"), len(grid)) ** 2, 1) ** 0.5
    return Band(
        runs=len(level),
        logarithmic=logarithmic,
        exact=not tolerance_floor.share,
        steps=grid.astype(int).tolist(),
        centre=centre.tolist(),
        limit=np.maximum(limit, 1e-300).tolist(),
        floor=floor.tolist(),
        bend=bend.tolist(),
        shrink={window: shares.tolist() for window, shares in shrink.items()},
    )


def _table(curves: Sequence[Curve], grid: Floats, logarithmic: bool) -> Floats:
    """Returns one row for each run, with NaN at the steps that it did not reach."""
    rows = []
    for curve in curves:
        values = np.log(curve.values) if logarithmic else np.array(curve.values)
        lone = len(grid) == 1 == len(values)
        rows.append(values if lone else np.interp(grid, curve.steps, values, left=np.nan, right=np.nan))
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
        # If the accepted level is above the old one, its noise is taken to be larger in proportion.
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
    """How much a mean of `window` values varies, relative to one value. It is 1 if whole runs lie high or low."""
    sums = np.cumsum(scores, axis=1)
    sums[:, window:] -= sums[:, :-window].copy()
    means = sums / np.minimum(np.arange(1, scores.shape[1] + 1), window)
    measured = np.sqrt(_pool((means**2).sum(axis=0) / freedom, max(4 * window, 16)))
    # A few runs may agree by chance, so the window never narrows the band beyond a minimum.
    return np.clip(measured, np.maximum(window**-0.5, 0.6 / np.sqrt(freedom)), 1)


def _student(sigmas: float, freedom: Floats) -> Floats:
    """The quantile of Student's t that is as unlikely as `sigmas` standard deviations of a normal distribution."""
    distinct, inverse = np.unique(np.maximum(freedom, 2), return_inverse=True)
    return np.asarray(-stdtrit(distinct, ndtr(-sigmas))[inverse])


def _floor(centre: Floats, sample: Curve, tolerance_floor: ToleranceFloor, logarithmic: bool) -> Floats:
    values = np.exp(centre) if logarithmic else np.abs(centre)
    if not tolerance_floor.share:
        # Only the rounding error of taking a mean is allowed.
        return np.full(len(values), 1e-12 * (1 if logarithmic else values.max() or 1))
    floor = np.maximum(tolerance_floor.share * values, tolerance_floor.share_of_peak * np.quantile(values, 0.95))
    if tolerance_floor.last_digit:
        precision = Precision(sample.values)
        floor = np.maximum(floor, [1.001 * precision.last_digit(value) for value in values.tolist()])
    return np.asarray(np.log1p(floor / values) if logarithmic else np.maximum(floor, 1e-12 * (values.max() or 1)))
