"""Lays out one number a run as a chart, with marks at the runs where something changed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from farm.history.summaries import StageSummary
from farm.history.trends import COSTS, ChangePoint, change_points
from farm.reports.drawing import BOTTOM, LEFT, RIGHT, TOP, Drawing, Scale
from farm.util.text import show_names

_COSTS = {
    "step_seconds": ("step time", "s", 1),
    "gpu_memory": ("peak GPU memory", "GiB", 1 << 30),
    "host_memory": ("peak host memory", "GiB", 1 << 30),
    "seconds": ("duration", "s", 1),
}
MAIN_KINDS = ("loss", "eval_loss", "reward")
_DATES = 5


@dataclass
class Event:
    place: int
    """The index of its run."""
    kind: str
    """`accept`, `change`, `packages` or `baseline`."""
    text: str


@dataclass
class Trend:
    drawing: Drawing
    points: str
    """JSON for the page's script: each point's run, x, y, value, and whether it lies beyond the axis."""
    events: list[Event]
    """Its own change points."""
    changes: list[ChangePoint]
    is_main: bool


class TimeAxis:
    """Runs are evenly spaced, since a day may have several or none."""

    def __init__(self, times: Sequence[float]) -> None:
        self.xs = list(map(Scale([0, len(times) - 1], LEFT + 6, RIGHT - 12), range(len(times))))
        form = "%H:%M" if times[-1] - times[0] < 86400 else "%m-%d" if times[-1] - times[0] < 3e7 else "%Y-%m"
        places = sorted({round(number * (len(times) - 1) / (_DATES - 1)) for number in range(_DATES)})
        self.ticks = [(self.xs[place], time.strftime(form, time.gmtime(times[place]))) for place in places]

    def draw(
        self, name: str, values: dict[int, float], whole: Sequence[int], line: Sequence[int], from_zero: bool = False
    ) -> tuple[Drawing, str]:
        """`values` are by run. Those in `whole` set the axis, and the line joins those in `line`."""
        shown = [values[place] for place in whole if place in values] or list(values.values())
        low, high = min(shown), max(shown)
        y = Scale([low, high, *[0.0] * from_zero], BOTTOM, TOP)
        ys = {place: y(value) for place, value in values.items()}
        path = " ".join([f"{self.xs[place]},{ys[place]}" for place in line if place in ys])
        points = [(at, self.xs[at], ys[at], value, int(not low <= value <= high)) for at, value in values.items()]
        return Drawing(name, {"points": path}, "", self.ticks, y.ticks()), to_json(points).decode()


def series_names(rows: Sequence[StageSummary]) -> list[str]:
    """The losses come first, and the probe's own readings last."""
    kinds = {name: summary.kind for row in rows for name, summary in row.series.items()}
    rank = {kind: number for number, kind in enumerate(MAIN_KINDS)}
    return sorted(kinds, key=lambda name: (rank.get(kinds[name] or "", len(rank)), name.startswith("probe/"), name))


def describe_change(name: str, change: ChangePoint) -> str:
    size = f"{name} {'rose' if change.share > 0 else 'fell'} {abs(100 * change.share):.3g}%"
    size += "" if change.first is change.last else " gradually"
    good, bad = ((row.commit or "")[:10] for row in (change.good, change.bad))
    if not (good and bad):
        return f"{size}, from run {change.first.run} on"
    return f"{size}, with no new commit, at {bad}" if good == bad else f"{size}, beginning in commits {good}..{bad}"


def stage_events(rows: Sequence[StageSummary]) -> list[Event]:
    events, baseline = [], ""
    for place, row in enumerate(rows):
        if row.accepted:
            events.append(Event(place, "accept", "accepted as the new normal"))
        if row.changed_packages:
            events.append(Event(place, "packages", show_names(row.changed_packages, 8)))
        if baseline and row.baseline not in ("", baseline):
            events.append(
                Event(place, "baseline", "another baseline: the hardware, the command or its settings changed")
            )
        baseline = row.baseline or baseline
    return events


def trends(rows: Sequence[StageSummary], names: list[str], axis: TimeAxis) -> list[Trend]:
    # A run that was stopped early has a far higher loss, which would flatten all the others.
    passed = [place for place, row in enumerate(rows) if row.status == "passed"]
    lengths = {rows[place].last_step for place in passed}
    whole = [place for place, row in enumerate(rows) if row.last_step in lengths and row.status != "error"]
    places = {row.id: place for place, row in enumerate(rows)}

    def trend(title: str, unit: str, values: dict[int, float], changes: list[ChangePoint], is_main: bool) -> Trend:
        events = [Event(places[each.first.id], "change", describe_change(title, each)) for each in changes]
        return Trend(*axis.draw(title + unit, values, whole, passed), events, changes, is_main)

    of_series, of_costs = [], []
    for name in names:
        found = {place: row.series[name] for place, row in enumerate(rows) if name in row.series}
        values = {place: summary.tail for place, summary in found.items()}
        of_series.append(trend(name, "", values, change_points(rows, name), found[max(found)].kind in MAIN_KINDS))
    for field, (title, unit, size) in _COSTS.items():
        if values := {at: value / size for at, row in enumerate(rows) if (value := getattr(row, field)) is not None}:
            changes = change_points(rows, field, is_cost=True) if field in COSTS else []
            of_costs.append(trend(title, f", {unit}", values, changes, True))
    return sorted(of_series + of_costs, key=lambda each: not each.is_main)
