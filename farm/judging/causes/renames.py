"""Matches the modules of two runs, although some were renamed, added or removed."""

from collections import defaultdict
from difflib import SequenceMatcher
from typing import Any

Row = dict[str, Any]


def names_as_in(now: list[Row], then: list[Row]) -> list[str]:
    """For each of the earlier run's modules, the name that it has now."""
    if [(row["name"], row["type"]) for row in now] == [(row["name"], row["type"]) for row in then]:
        return [row["name"] for row in then]
    ours, theirs = _children(now), _children(then)
    matched: dict[int, int] = {}
    waiting: list[tuple[int | None, int | None]] = [(None, None)]
    while waiting:
        parent, earlier = waiting.pop()
        pairs = _match({n: now[n] for n in ours[parent]}, {n: then[n] for n in theirs[earlier]})
        matched |= {old: new for new, old in pairs}
        waiting += pairs
    # A module that was moved into another container has no matched parent.
    taken = set(matched.values())
    left = {n: row for n, row in enumerate(now) if n not in taken and row.get("weights")}
    gone = {n: row for n, row in enumerate(then) if n not in matched and row.get("weights")}
    matched |= {old: new for new, old in _in_order(left, gone)}
    names = {row["name"] for row in now}
    return [
        now[matched[n]]["name"] if n in matched else row["name"] + " (as it was)" * (row["name"] in names)
        for n, row in enumerate(then)
    ]


def _children(rows: list[Row]) -> dict[int | None, list[int]]:
    found = defaultdict(list)
    for number, row in enumerate(rows):
        found[row["parent"]].append(number)
    return found


def _own_name(row: Row) -> str:
    return str(row["name"].rpartition(".")[2])


def _match(now: dict[int, Row], then: dict[int, Row]) -> list[tuple[int, int]]:
    """Siblings match by name and type, then by type and order, and then by name alone."""
    # A layer that is added to a Sequential renumbers those after it.
    renumbered = len(now) != len(then)

    def by_name(with_type: bool) -> list[tuple[int, int]]:
        earlier = {_own_name(row): n for n, row in then.items()}
        found = [(n, earlier[_own_name(row)]) for n, row in now.items() if _own_name(row) in earlier]
        found = [(n, old) for n, old in found if not (renumbered and _own_name(now[n]).isdecimal())]
        return [(n, old) for n, old in found if not with_type or now[n]["type"] == then[old]["type"]]

    pairs: list[tuple[int, int]] = []

    def take(found: list[tuple[int, int]]) -> None:
        for new, old in found:
            pairs.append((new, old))
            del now[new], then[old]

    take(by_name(with_type=True))
    take(_in_order(now, then))
    take(by_name(with_type=False))
    # A class may have been renamed together with its attribute.
    return [*pairs, (next(iter(now)), next(iter(then)))] if len(now) == len(then) == 1 else pairs


def _in_order(now: dict[int, Row], then: dict[int, Row]) -> list[tuple[int, int]]:
    def looks(rows: dict[int, Row]) -> list[tuple[str, ...]]:
        return [(row["type"], *(each[0] for each in row.get("weights", {}).values())) for row in rows.values()]

    ours, theirs = list(now), list(then)
    blocks = SequenceMatcher(None, looks(now), looks(then), autojunk=False).get_matching_blocks()
    return [(ours[new + offset], theirs[old + offset]) for new, old, size in blocks for offset in range(size)]
