"""Warns of what gets worse too slowly for a rolling baseline to see. `baseline`, `speed` and `memory` use it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from farm.checks.base import Check
from farm.model.context import MIN_RUNS, Measurement
from farm.series.precision import Precision
from farm.series.stream import Series
from farm.util.text import plural, show_number

LEAST_SHARE = 0.0025
"""A loss that has moved by less than this has not drifted."""
_SHARE_OF_PEAK = 2e-4


class _Origin(Protocol):
    @property
    def run(self) -> str: ...

    @property
    def commit(self) -> str | None: ...


def commit_range(good: _Origin, bad: _Origin) -> str:
    """Ends the sentence "it began ..."."""
    runs = f"between runs {good.run} and {bad.run}"
    if not good.commit or not bad.commit:
        return runs
    if good.commit == bad.commit:
        return f"{runs}, which both had commit {good.commit[:10]}, so look at the data, the packages and the machine"
    return f"in commits {good.commit[:10]}..{bad.commit[:10]}"


def warn_of_series_drift(check: Check[Any], series: Series, sign: int, least: float, ended: bool = True) -> None:
    """`sign` is 1 if higher is worse. If the series has not `ended`, only the trusted runs are looked at."""
    past, curve = check.context.baseline.trends.get(series.name, []), series.curve
    if len(past) <= MIN_RUNS or not curve.steps:
        return
    # Imported here because NumPy is slow to load, and only a stage with past runs needs it.
    from farm.series.change_points import comparable

    now = curve.summary()
    measured = [*past, Measurement("", None, now.tail, (now.points, now.last_step))] if ended else past
    latest = next(each for each in comparable([each.shape for each in measured]) if each[-1] == len(measured) - 1)
    # As in the band, a change in the last printed digit is none, nor is one that is tiny beside the curve's peak.
    digit = 1.01 * Precision(curve.values).last_digit(measured[-1].value)
    smallest = max(digit, _SHARE_OF_PEAK * max(abs(now.min), abs(now.max))) if ended else 0
    _warn(check, series.name, series.name, [measured[index] for index in latest], sign, least, smallest, show_number)


def warn_of_cost_drift(
    check: Check[Any], cost: str, label: str, value: float, least: float, smallest: float, show: Callable[[float], str]
) -> None:
    """Warns if the cost has grown, over many runs, by more than the share `least` and the amount `smallest`."""
    past = check.context.baseline.costs.get(cost, [])
    if len(past) > MIN_RUNS and value > (1 + least / 4) * min(each.value for each in past):
        _warn(check, cost, label, [*past, Measurement("", None, value)], 1, least, smallest, show)


def _warn(
    check: Check[Any],
    name: str,
    label: str,
    measured: Sequence[Measurement],
    sign: int,
    least: float,
    smallest: float,
    show: Callable[[float], str],
) -> None:
    from farm.series.change_points import find_worsening

    change = find_worsening([each.value for each in measured], least, sign)
    if change is None or abs(change.after - change.before) <= smallest:
        return
    # The run that is being judged is not in the history yet, so the range ends before it.
    bad = measured[min(change.latest, len(measured) - 2)]
    good = measured[min(change.earliest - 1, len(measured) - 3)]
    size = f"{'up' if sign > 0 else 'down'} by {abs(change.share):.2%}"
    if change.is_gradual:
        how = f"has drifted {size} over {plural(change.end - change.start + 1, 'run')}"
    else:
        how = f"stepped {size} and has stayed there for {plural(len(measured) - change.start, 'run')}"
    check.warn(
        f"{label} {how}, from {show(change.before)} to {show(change.after)}; it began {commit_range(good, bad)}. "
        "If that is meant, `farm accept` this run",
        code="drift",
        series=name,
        observed=change.after,
        expected=change.before,
        detail="\n".join(
            f"{when} run {each.run}" + (f", at commit {each.commit}" if each.commit else "")
            for when, each in (("It began after", good), ("It had begun by", bad))
        ),
    )
