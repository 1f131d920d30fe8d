"""Finds the change points among a stage's stored runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm.checks.drift import LEAST_SHARE
from farm.history.summaries import StageSummary
from farm.series.change_points import comparable, find_changes

COSTS = {"step_seconds": 0.1, "host_memory": 0.05, "gpu_memory": 0.05}
"""The fields of a summary that have trends as series do, each with the least change that counts."""


@dataclass(frozen=True, kw_only=True)
class ChangePoint:
    first: StageSummary
    """The likeliest first run that differs."""
    last: StageSummary
    """The run in which it reached its new level. For a step, that is `first`."""
    good: StageSummary
    """It began after this run, and no later than `bad`."""
    bad: StageSummary
    before: float
    after: float
    share: float
    """The signed size, as a share of `before`."""


def change_points(rows: Sequence[StageSummary], series: str, is_cost: bool = False) -> list[ChangePoint]:
    """The changes in one stage's trusted runs, oldest first. `series` is a name, a kind, or one of COSTS.

    An accepted run starts a new level, and so is no change point. A job's own metric may have the name of one of
    COSTS, and is then the one that is meant, unless `is_cost`.
    """
    is_cost = is_cost or (series in COSTS and not any(row.find(series) for row in rows))
    points = [
        ChangePoint(
            first=level[each.start][0],
            last=level[each.end][0],
            good=level[each.earliest - 1][0],
            bad=level[each.latest][0],
            before=each.before,
            after=each.after,
            share=each.share,
        )
        for level in _levels(rows, series, is_cost)
        for each in find_changes([value for _, value in level], COSTS.get(series, LEAST_SHARE))
    ]
    return sorted(points, key=lambda each: each.first.started)


def _levels(rows: Sequence[StageSummary], series: str, is_cost: bool) -> Iterator[list[tuple[StageSummary, float]]]:
    """Each group of runs that should have one value, with the values that they have."""
    groups: dict[tuple[str, int], list[tuple[StageSummary, float, object]]] = {}
    accepted: dict[str, int] = {}
    for row in rows:
        if row.accepted:
            accepted[row.baseline] = row.id
        found = None if is_cost else row.find(series)
        value = getattr(row, series) if is_cost else found and found.tail
        if row.trusted and row.status == "passed" and value is not None:
            group = groups.setdefault((row.baseline, accepted.get(row.baseline, 0)), [])
            group.append((row, value, found and (found.points, found.last_step)))
    for group in groups.values():
        for indexes in comparable([shape for _, _, shape in group]):
            yield [group[index][:2] for index in indexes]
