"""Expands a job's matrix, and fills its values in."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from farm.suite.document import Mistake, Place
from farm.suite.template import LITERAL, NODE_NAMES, PLACEHOLDER, literal
from farm.util.errors import did_you_mean

MAX_WIDTH = 4096
_COMMANDS = {"run", "setup"}
_FILLED_ON_THE_NODE = {"env", "checkpoint", "outputs", "metrics", "matches", "source"}


def expand(matrix: Any, place: Place) -> list[tuple[str, dict[str, str]]]:
    """Each combination's suffix for the job's name, and its values. `include` works as in GitHub Actions."""
    if not matrix:
        return [("", {})]
    if not isinstance(matrix, dict):
        raise Mistake(place, "expected a list of values for each name")
    axes = {name: _axis(name, values, place) for name, values in matrix.items() if name not in ("include", "exclude")}
    if (width := math.prod(map(len, axes.values()))) > MAX_WIDTH:
        raise Mistake(place, f"it makes {width:,} jobs, and the limit is {MAX_WIDTH:,}")
    rows = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())] if axes else []
    for index, entry in enumerate(_entries(matrix, "exclude", place)):
        for name, value in entry.items():
            where = (*place, "exclude", index, name)
            if name not in axes:
                raise Mistake(where, f"not a name of this matrix{did_you_mean(name, axes)}")
            if value not in axes[name]:
                raise Mistake(where, f"{value!r} is not among its values{did_you_mean(value, axes[name])}")
        rows = [row for row in rows if not entry.items() <= row.items()]
    combinations = [(_suffix(row), row) for row in rows]
    for entry in _entries(matrix, "include", place):
        matching = [row for row in rows if all(row[name] == entry[name] for name in axes if name in entry)]
        for row in matching:
            row.update(entry)
        if not matching:
            combinations.append((_suffix(entry), entry))
    if not combinations:
        raise Mistake(place, "it leaves no job")
    return combinations


def _suffix(values: dict[str, str]) -> str:
    return "[" + ",".join(f"{name}={value}" for name, value in values.items()) + "]"


def _axis(name: str, values: Any, place: Place) -> list[str]:
    where = (*place, name)
    if not re.fullmatch(r"[\w.-]+", name):
        raise Mistake(where, "a matrix name may hold letters, digits, `_`, `.` and `-`")
    if not values:
        raise Mistake(where, "expected at least one value")
    texts = [_text(value, where) for value in (values if isinstance(values, list) else [values])]
    if len(set(texts)) < len(texts):
        raise Mistake(where, "a value is listed twice")
    return texts


def _text(value: Any, place: Place) -> str:
    if isinstance(value, dict | list):
        raise Mistake(place, "a matrix value is plain text; `include` ties several values together")
    return str(value or "")


def _entries(matrix: dict[str, Any], key: str, place: Place) -> list[dict[str, str]]:
    entries = matrix.get(key) or []
    if not (isinstance(entries, list) and all(entry and isinstance(entry, dict) for entry in entries)):
        raise Mistake((*place, key), "expected a list of mappings, such as [{zero: 3}]")
    return [{name: _text(value, (*place, key)) for name, value in entry.items()} for entry in entries]


def fill(data: Any, values: Mapping[str, str], place: Place) -> Any:
    """A copy with `values` filled in. Commands are only checked: they are filled in whole on the node."""
    if isinstance(data, dict):
        return {key: fill(value, values, (*place, key)) for key, value in data.items() if not key.startswith("x-")}
    if isinstance(data, list):
        return [fill(value, values, (*place, index)) for index, value in enumerate(data)]
    if not isinstance(data, str) or "${{" not in data:
        return data
    if "${{" in PLACEHOLDER.sub("", data):
        raise Mistake(place, "a `${{` is not closed by `}}`")
    command = place[-1] in _COMMANDS and "env" not in place
    again = command or not _FILLED_ON_THE_NODE.isdisjoint(place)

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        if name == LITERAL:
            return match[0] if again else "${{"
        if name in NODE_NAMES and not again:
            raise Mistake(place, f"{name} is known only on the node: use it in commands, `env` and paths")
        if name not in values and name not in NODE_NAMES:
            known = [*values, *NODE_NAMES]
            raise Mistake(place, f"unknown name {name!r}" + (did_you_mean(name, known) or f"; use {', '.join(known)}"))
        if command or name in NODE_NAMES:
            return match[0]
        return literal(values[name]) if again else values[name]

    return PLACEHOLDER.sub(replace, data)
