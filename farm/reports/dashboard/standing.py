"""Where a stage stands after its latest run: whether it is failing and since when, and whether it is flaky."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from farm.history.summaries import StageSummary
from farm.util.text import plural

RECENT = 30
"""Flakiness and slow changes are looked for in this many of a stage's latest runs."""
# With other commits in between, one or two short failures may well be real faults that were mended.
_RECOVERIES = 3
Rows = Sequence[StageSummary]


def has_failed(row: StageSummary) -> bool:
    return row.status in ("regressed", "crashed") and not row.accepted


def outcome(row: StageSummary) -> str:
    """The row's status, or `accepted` or `flaky`."""
    return "accepted" if row.accepted else "flaky" if row.flaky and row.status == "passed" else row.status


def job_outcome(outcomes: Sequence[str]) -> str:
    order = ("regressed", "crashed", "error", "flaky", "accepted")
    return next((each for each in order if each in outcomes), outcomes[0])


def why(row: StageSummary) -> str:
    """The first finding, with the first cause if that adds something."""
    text = row.finding or ""
    if text and row.cause and row.cause_part != "unknown" and not row.cause.startswith(text):
        return f"{text.rstrip('. ')}. Cause ({row.cause_part}): {row.cause}"
    return row.cause if text and row.cause and row.cause.startswith(text) else text


@dataclass(kw_only=True)
class Failure:
    latest: StageSummary
    last_row: StageSummary
    """The stage's last run. It is `latest`, unless errors have followed that."""
    first: StageSummary
    """The run since which the stage has always failed."""
    good: StageSummary | None
    """The last run before that."""
    count: int
    first_bad: str | None
    """The commit that bisecting named."""
    changed_packages: list[str]
    """How the packages of `first` differ from those of `good`."""
    same_since: StageSummary
    """The run since which it has failed in the way that it does now."""
    flakiness: str


def failure_of(rows: Rows) -> Failure | None:
    """An `error` says nothing about the job, so it neither begins nor ends a failure."""
    judged = [row for row in rows if row.status != "error"]
    failed = list(takewhile(has_failed, reversed(judged)))
    if not failed:
        return None
    latest, first = failed[0], failed[-1]
    good = judged[-len(failed) - 1] if len(judged) > len(failed) else None
    alike = takewhile(lambda row: (row.status, row.finding_check) == (latest.status, latest.finding_check), failed)
    between = [row for row in rows if good and good.started < row.started <= first.started]
    return Failure(
        latest=latest,
        last_row=rows[-1],
        first=first,
        good=good,
        count=len(failed),
        first_bad=next((row.first_bad for row in reversed(failed) if row.first_bad), None),
        changed_packages=[change for row in between for change in row.changed_packages],
        same_since=list(alike)[-1],
        flakiness=flakiness(rows),
    )


def _had_same_inputs(before: StageSummary, after: StageSummary) -> bool:
    same_code = before.commit is not None and before.commit == after.commit and not (before.dirty or after.dirty)
    return same_code and before.baseline == after.baseline and not after.changed_packages


def flakiness(rows: Rows) -> str:
    """The evidence that the stage is flaky, or nothing if there is none."""
    judged = [row for row in rows[-RECENT:] if row.status != "error"]
    recoveries = [(a, b) for a, b in pairwise(judged) if has_failed(a) and b.status == "passed"]
    retries = sum(row.flaky for row in judged)
    unexplained = sum(_had_same_inputs(*pair) for pair in recoveries)
    evidence = [f"passed only on a retry {plural(retries, 'time')}"] if retries else []
    if unexplained:
        evidence.append(f"failed and then passed with the same commit and packages {plural(unexplained, 'time')}")
    elif len(recoveries) >= _RECOVERIES:
        evidence.append(f"failed and recovered {len(recoveries)} times")
    return f"{', and '.join(evidence)} in its last {plural(len(judged), 'run')}" if evidence else ""
