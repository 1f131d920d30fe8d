"""Refuses a suite that would be too large once it is written out, before any time is spent on planning it."""

import math
from typing import Any

from farm.suite.document import CHARACTERS_PER_VALUE, KeyPath, SuiteError
from farm.suite.matrix import MAX_WIDTH, expand

MAX_JOBS = 10_000
MAX_STAGES = 50_000
MAX_PLANNED_VALUES = 3_000_000

Combinations = list[tuple[str, dict[str, str]]]


def expand_within_limits(jobs: list[Any], defaults: Any) -> list[Combinations]:
    """Returns each job's combinations. A job that is malformed is left for validation to describe."""
    jobs = [job if isinstance(job, dict) else {} for job in jobs]
    values = 0
    for index, job in enumerate(jobs):
        values += _matrix_size(job.get("matrix"))
        _check(values, MAX_PLANNED_VALUES, "values", ("jobs", index, "matrix"))
    expanded, count, stages, default_size = [], 0, 0, _size(defaults)
    for index, job in enumerate(jobs):
        expanded.append(combinations := expand(job.get("matrix"), ("jobs", index, "matrix")))
        own_stages = job["stages"] if isinstance(job.get("stages"), list) else []
        count += len(combinations)
        stages += len(combinations) * len(own_stages)
        _check(count, MAX_JOBS, "jobs", ("jobs", index))
        _check(stages, MAX_STAGES, "stages", ("jobs", index))
        # Every stage gets its own copy of what it inherits, and a placeholder may stand for the whole name.
        row = max(sum(map(len, row.values())) + len(suffix) for suffix, row in combinations)
        name = str(job.get("name"))
        longest = len(name) + row * (1 + name.count("${{"))
        shared = {key: value for key, value in job.items() if key not in ("matrix", "stages")}
        inherited = _filled(_size(shared), longest) + _filled(default_size, longest)
        values += len(combinations) * (_filled(_size(own_stages), longest) + inherited * len(own_stages))
        _check(values, MAX_PLANNED_VALUES, "values", ("jobs", index))
    return expanded


def _check(count: int, limit: int, what: str, key_path: KeyPath) -> None:
    if count > limit:
        message = f"with its matrices and defaults written out, the suite has more than the limit of {limit:,} {what}"
        raise SuiteError(key_path, f"{message}; split it into several suites")


def _size(data: Any) -> tuple[int, int]:
    """Returns how many values and how many placeholders there are."""
    if isinstance(data, str):
        return 1 + len(data) // CHARACTERS_PER_VALUE, data.count("${{")
    if isinstance(data, dict):
        data = [value for key, value in data.items() if not key.startswith("x-")]
    sizes = [_size(each) for each in data or ()]
    return 1 + sum(values for values, _ in sizes), sum(placeholders for _, placeholders in sizes)


def _filled(size: tuple[int, int], longest: int) -> int:
    return size[0] + size[1] * longest // CHARACTERS_PER_VALUE


def _matrix_size(matrix: Any) -> int:
    """Each combination holds one value of each name, and is compared with each entry of `include` and `exclude`."""
    if not isinstance(matrix, dict):
        return 0
    lists = {name: each if isinstance(each, list) else [each] for name, each in matrix.items()}
    entries = [*lists.pop("include", ()), *lists.pop("exclude", ())]
    width = math.prod(map(len, lists.values()))
    row = sum(max((_size([name, value])[0] for value in axis), default=0) for name, axis in lists.items())
    # A matrix that is too wide has a plainer message of its own.
    return width * (row + _size(entries)[0]) if width <= MAX_WIDTH else 0
