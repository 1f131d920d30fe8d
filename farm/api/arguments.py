"""Checks the arguments that describe a stage without a suite. Messages name them by their flags."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_args

from farm.checks.asserts import parse_bound
from farm.model.context import Profile, StageInfo
from farm.readers.log import check_pattern
from farm.util.errors import InputError

PathLike = str | os.PathLike[str]
_SERIES = ("loss", "eval_loss", "reward", "grad_norm", "lr", "step")


def texts(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    """Lets a single text or path stand for a list of one."""
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given or ())]


def stage_info(series: Mapping[str, str] | None, profile: str, **others: Any) -> StageInfo:
    if not all(kind in _SERIES and name for kind, name in (series or {}).items()):
        raise InputError(f"--series takes KIND=NAME, where KIND is one of {', '.join(_SERIES)}")
    for name, least in (("steps", 1), ("from_step", 0)):
        if others.get(name) is not None and others[name] < least:
            raise InputError(f"--{name.replace('_', '-')} must be at least {least}, not {others[name]}")
    if profile not in get_args(Profile):
        raise InputError(f"--profile takes auto, supervised or rl, not {profile!r}")
    return StageInfo(series=dict(series or {}), profile=cast(Profile, profile), **others)


def valid_patterns(patterns: Sequence[str] | None) -> tuple[str, ...]:
    try:
        return tuple(map(check_pattern, texts(patterns)))
    except ValueError as error:
        raise InputError(f"--pattern: {error}") from None


def chosen_checks(
    written: str | Mapping[str, Any] | None, asserts: Sequence[str] | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a stage's `checks` mapping, and the source text of the user's own checks."""
    checks, sources = _parsed(written) if written else ({}, {})
    try:
        expressions = [parse_bound(each).text for each in texts(asserts)]
    except ValueError as error:
        raise InputError(f"--assert: {error}") from None
    if expressions:
        checks["assert"] = [*(checks.get("assert") or ()), *expressions]
    return checks, sources


def _parsed(written: str | Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    # Most calls choose no checks, and so need not import the YAML parser.
    from farm.suite.checks import parse_checks

    text = written if isinstance(written, str) else json.dumps(dict(written), ensure_ascii=False, default=str)
    return parse_checks(text, Path.cwd())
