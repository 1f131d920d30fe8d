"""Puts the causes that checks saw and those that a comparison found in one order."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from farm.checks.base import Check, matches
from farm.model.causes import Cause, Comparison
from farm.model.verdict import Finding

_MAX_CAUSES = 10
# A check may need a few updates to be sure of a fault that was there from the first.
_WARNING_DELAY = 3
# A batch that differs in nothing else. Field 1 of a pair is its targets.
_LABELS_OR_MASKS = re.compile(r"batch: (?:(?:\w*(?:label|target|mask)\w*|1|y)(?:, |$))+")


def name_of(warning: Finding) -> str:
    return f"{warning.check}/{warning.code}"


def rank_causes(
    findings: Sequence[Finding],
    warnings: Sequence[Finding],
    *,
    checks: Mapping[str, type[Check[Any]]],
    comparison: Comparison | None,
    symptoms: Sequence[Cause],
    usual_warnings: Collection[str],
) -> list[Cause]:
    """`usual_warnings` has the names of the last good run's warnings, which cannot be what broke since."""
    if not findings and not warnings:
        return []
    warnings = [each for each in warnings if each not in findings]
    kinds = [(each, checks.get(each.check, Check)) for each in findings]
    # What a check says of a change since past runs, the comparison says better.
    certain = [each for each, check in kinds if not matches(each.code, check.history_codes)]
    compared = _that_could_explain(comparison, [check for _, check in kinds]) if comparison else []
    since = next((each.step for each in compared if each.part != "environment"), None)
    new = [each for each in warnings if name_of(each) not in usual_warnings]
    early = [each for each in new if since is None or (each.step or 0) <= since + _WARNING_DELAY]
    own, shared = ([each for each in compared if (each.part == "environment") == flag] for flag in (False, True))
    leading = []
    if own and (explained := _explained_by(own[0], [*certain, *early])):
        batch = own.pop(0)
        leading = [replace(batch, message=f"{batch.message}; that would explain `{explained.code}`")]
    causes = [*leading, *_stated(certain), *_stated(early), *own, *symptoms, *_stated([*findings, *new]), *shared]
    causes.sort(key=lambda each: each.part == "unknown")
    if findings and not causes:
        causes.append(_unknown(comparison))
    causes += _stated(warnings)
    unique = {(each.part, each.where, each.message): each for each in causes}
    return list(unique.values())[:_MAX_CAUSES] or [_unknown(None, "the warning does not show what is behind it")]


def _explained_by(first: Cause, seen: Sequence[Finding]) -> Finding | None:
    """A check sees wrong labels or a wrong mask where they are used, and the comparison where they come from."""
    located = next((each for each in seen if each.cause), None)
    is_downstream = located and located.cause and located.cause.part in ("forward", "loss")
    return located if is_downstream and _LABELS_OR_MASKS.fullmatch(first.where) else None


def _stated(findings: Sequence[Finding]) -> list[Cause]:
    return [
        replace(each.cause, message=each.cause.message or each.message, step=each.cause.step or each.step)
        for each in findings
        if each.cause
    ]


def _that_could_explain(comparison: Comparison, checks: list[type[Check[Any]]]) -> list[Cause]:
    causes = comparison.causes
    if comparison.outcome in ("identical", "noise") and any(each.judges_cost for each in checks):
        # A change that leaves every number as it was can still cost time or memory.
        causes = comparison.differences + causes
    return [
        cause for cause in causes if any(each.cause_parts is None or cause.part in each.cause_parts for each in checks)
    ]


def _unknown(comparison: Comparison | None, otherwise: str = "the probe has no record of this stage") -> Cause:
    if comparison and comparison.against:
        unrelated = comparison.outcome == "different"
        said = "what differs from the last good run does not explain this" if unrelated else comparison.summary
        return Cause(part="unknown", message=f"the cause is not known: {said}")
    return Cause(part="unknown", message=f"the cause is not known: {comparison.summary if comparison else otherwise}")
