"""Expands a job's matrix into combinations, and fills their values into the job's `${{ }}` placeholders."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from farm.suite.document import KeyPath, SuiteError
from farm.suite.template import LITERAL, NODE_NAMES, PLACEHOLDER, literal
from farm.util.errors import did_you_mean

MAX_WIDTH = 4096
_COMMANDS = {"run", "setup"}
_FILLED_ON_THE_NODE = {"env", "checkpoint", "outputs", "metrics", "matches", "source"}


def expand(matrix: Any, key_path: KeyPath) -> list[tuple[str, dict[str, str]]]:
    """Returns each combination's suffix for the job's name, and its values. `include` works as in GitHub Actions."""
    if not matrix:
        return [("", {})]
    if not isinstance(matrix, dict):
        raise SuiteError(key_path, "expected a list of values for each name")
    axes = {name: _axis(name, matrix[name], key_path) for name in matrix if name not in ("include", "exclude")}
    if (width := math.prod(map(len, axes.values()))) > MAX_WIDTH:
        count = f"{width:,}" if width < 10**12 else "over a trillion"
        raise SuiteError(key_path, f"it makes {count} jobs, and the limit is {MAX_WIDTH:,}")
    rows = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())] if axes else []
    for index, entry in enumerate(_entries(matrix, "exclude", key_path)):
        for name, value in entry.items():
            where = (*key_path, "exclude", index, name)
            if name not in axes:
                raise SuiteError(where, f"not a name of this matrix{did_you_mean(name, axes)}")
            if value not in axes[name]:
                raise SuiteError(where, f"{value!r} is not among its values{did_you_mean(value, axes[name])}")
        rows = [row for row in rows if not entry.items() <= row.items()]
    combinations = [(_suffix(row), row) for row in rows]
    for entry in _entries(matrix, "include", key_path):
        matching = [row for row in rows if all(row[name] == entry[name] for name in axes if name in entry)]
        for row in matching:
            row.update(entry)
        if not matching:
            combinations.append((_suffix(entry), entry))
    if not combinations:
        raise SuiteError(key_path, "it leaves no job to run")
    return combinations


def _suffix(values: dict[str, str]) -> str:
    return "[" + ",".join(f"{name}={value}" for name, value in values.items()) + "]"


def _axis(name: str, values: Any, key_path: KeyPath) -> list[str]:
    where = (*key_path, name)
    if not re.fullmatch(r"[\w.-]+", name):
        raise SuiteError(where, "a matrix name may hold letters, digits, `_`, `.` and `-`")
    if not values:
        raise SuiteError(where, "expected at least one value")
    texts = [_text(value, where) for value in (values if isinstance(values, list) else [values])]
    if len(set(texts)) < len(texts):
        raise SuiteError(where, "a value is listed twice")
    return texts


def _text(value: Any, key_path: KeyPath) -> str:
    if isinstance(value, dict | list):
        raise SuiteError(key_path, "a matrix value must be plain text; use `include` to tie several values together")
    return str(value or "")


def _entries(matrix: dict[str, Any], key: str, key_path: KeyPath) -> list[dict[str, str]]:
    entries = matrix.get(key) or []
    if not (isinstance(entries, list) and all(entry and isinstance(entry, dict) for entry in entries)):
        raise SuiteError((*key_path, key), "expected a list of mappings, such as [{zero: 3}]")
    return [{name: _text(value, (*key_path, key)) for name, value in entry.items()} for entry in entries]


def fill(data: Any, values: Mapping[str, str], key_path: KeyPath) -> Any:
    """Returns a copy with `values` filled in. Commands are only validated, since the node fills in and quotes them."""
    if isinstance(data, dict):
        return {key: fill(value, values, (*key_path, key)) for key, value in data.items() if not key.startswith("x-")}
    if isinstance(data, list):
        return [fill(value, values, (*key_path, index)) for index, value in enumerate(data)]
    if not isinstance(data, str) or "${{" not in data:
        return data
    if "${{" in PLACEHOLDER.sub("", data):
        raise SuiteError(key_path, "a `${{` is not closed by `}}`")
    is_command = key_path[-1] in _COMMANDS and "env" not in key_path
    filled_on_node = is_command or not _FILLED_ON_THE_NODE.isdisjoint(key_path)

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        if name == LITERAL:
            return match[0] if filled_on_node else "${{"
        if name in NODE_NAMES and not filled_on_node:
            raise SuiteError(key_path, f"{name} is known only on the node: use it in commands, `env` and paths")
        if name not in values and name not in NODE_NAMES:
            known = [*values, *NODE_NAMES]
            advice = did_you_mean(name, known) or f"; use {', '.join(known)}"
            raise SuiteError(key_path, f"unknown name {name!r}{advice}")
        if is_command or name in NODE_NAMES:
            return match[0]
        return literal(values[name]) if filled_on_node else values[name]

    return PLACEHOLDER.sub(replace, data)
