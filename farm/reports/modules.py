"""Lays out the report's drawing of a model's modules, in the order of their calls."""

import math
from dataclasses import dataclass
from itertools import groupby

from farm.model.causes import ModuleRow

STATES = {
    "identical": "identical",
    "noise": "float noise",
    "parts": "the runs part here",
    "follows": "affected",
    "varies": "varying anyway",
    "new": "new",
}
_BEFORE, _AFTER, _SHORTEST_FOLD = 4, 5, 4
_MAX_FOLDED_ROWS = 2000
_MAX_STRETCHES = 400
# A bar is as long as the logarithm of its distance, from about float32's precision to the size of the output.
_DECADES = 8
_WORST_FIRST = ("parts", "new", "follows", "varies", "noise", "identical")


@dataclass
class Stretch:
    """Neighbouring modules that are in one state. Its place on the strip is in percent."""

    state: str
    left: float
    width: float


@dataclass
class Group:
    rows: list[ModuleRow]
    fold: str = ""
    """If the rows are folded away, what stands in for them."""


@dataclass
class ModuleMap:
    count: int
    states: list[str]
    strip: list[Stretch]
    groups: list[Group]
    mark: ModuleRow | None = None
    mark_at: float = 0


def bar_length(distance: float | None) -> float:
    """In percent."""
    if not distance or distance < 0:
        return 0
    return round(100 * min(max(1 + math.log10(distance) / _DECADES, 0.02), 1), 1) if math.isfinite(distance) else 100


def lay_out(rows: list[ModuleRow], with_folded_rows: bool = True) -> ModuleMap | None:
    """The modules around the first that differs are in view. All others are on the strip, and folded away."""
    if not rows:
        return None
    firsts = (index for state in ("parts", "noise", "new") for index, row in enumerate(rows) if row.state == state)
    place = next(firsts, None)
    start, stop = (0, 0) if place is None else (max(place - _BEFORE, 0), place + _AFTER + 1)
    limit = _MAX_FOLDED_ROWS if with_folded_rows else 0
    groups = [_folded(rows[:start], "earlier ", limit), Group(rows[start:stop])]
    groups.append(_folded(rows[stop:], "later " if stop else "", limit))
    states = [state for state in STATES if any(row.state == state for row in rows)]
    drawn = ModuleMap(len(rows), states, _strip(rows), [group for group in groups if group.rows or group.fold])
    if place is not None:
        drawn.mark, drawn.mark_at = rows[place], round(100 * (place + 0.5) / len(rows), 2)
    return drawn


def _folded(rows: list[ModuleRow], which: str, limit: int) -> Group:
    if len(rows) < _SHORTEST_FOLD:
        return Group(rows)
    states = [f"{count} {STATES[state]}" for state in STATES if (count := sum(row.state == state for row in rows))]
    return Group(rows if len(rows) <= limit else [], f"{len(rows)} {which}modules ({', '.join(states)})")


def _strip(rows: list[ModuleRow]) -> list[Stretch]:
    size = -(-len(rows) // _MAX_STRETCHES)
    cells = [rows[start : start + size] for start in range(0, len(rows), size)]
    strip, done = [], 0
    for state, group in groupby(cells, key=lambda cell: min((row.state for row in cell), key=_WORST_FIRST.index)):
        count = sum(map(len, group))
        strip.append(Stretch(state, round(100 * done / len(rows), 2), round(100 * count / len(rows), 2)))
        done += count
    return strip
