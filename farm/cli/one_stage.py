"""A stage described by flags, for the commands that take no suite."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.checks.asserts import parse_bound
from farm.model.context import StageInfo
from farm.model.plan import JobPlan, Plan, Resources, StagePlan
from farm.readers.log import check_pattern
from farm.suite.template import literal
from farm.util.errors import InputError

_SERIES = ("loss", "eval_loss", "grad_norm", "lr", "step")


def stage_info(series: Sequence[str] | None, profile: str, **others: Any) -> StageInfo:
    named = {kind: name for kind, _, name in (each.partition("=") for each in series or ())}
    if not all(kind in _SERIES and name for kind, name in named.items()):
        raise InputError(f"--series takes KIND=NAME, where KIND is one of {', '.join(_SERIES)}")
    if profile not in ("supervised", "rl"):
        raise InputError(f"--profile takes supervised or rl, not {profile!r}")
    return StageInfo(series=named, profile="rl" if profile == "rl" else "supervised", **others)


def valid_patterns(patterns: Sequence[str] | None) -> tuple[str, ...]:
    try:
        return tuple(map(check_pattern, patterns or ()))
    except ValueError as error:
        raise InputError(f"--pattern: {error}") from None


def chosen_checks(inline: str | None, asserts: Sequence[str] | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The `checks` mapping, and the sources of the user's own checks."""
    checks: dict[str, Any] = {}
    sources: dict[str, str] = {}
    if inline:
        from farm.suite.checks import parse_checks

        checks, sources = parse_checks(inline, Path.cwd())
    try:
        texts = [parse_bound(text).text for text in asserts or ()]
    except ValueError as error:
        raise InputError(f"--assert: {error}") from None
    if texts:
        checks["assert"] = [*(checks.get("assert") or ()), *texts]
    return checks, sources


def command_line(words: Sequence[str]) -> str:
    """One word with spaces in it is taken for a shell command, unless it names a program."""
    if len(words) == 1 and " " in words[0] and not shutil.which(words[0]):
        return literal(words[0])
    assigned = [re.fullmatch(r"(\w+=)(.*)", word, re.DOTALL) for word in words]
    count = next((index for index, match in enumerate(assigned) if not match), len(words))
    settings = [match[1] + shlex.quote(match[2]) for match in assigned[:count] if match]
    return literal(" ".join([*settings, shlex.join(words[count:])]))


def visible_gpus() -> int:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and Path("/proc/driver/nvidia").exists():
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def one_stage_plan(name: str, stage: StagePlan, sources: dict[str, str]) -> Plan:
    return Plan(name=name, folder=Path.cwd(), jobs=(JobPlan(name=name, stages=(stage,)),), custom_checks=sources)


def whole_machine() -> Resources:
    """What the command would have had without the farm."""
    return Resources(cpus=len(os.sched_getaffinity(0)), gpus=visible_gpus())
