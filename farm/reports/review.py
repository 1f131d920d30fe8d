"""The list with which `farm watch` and `farm init` end: what was found right, found wrong, or could not be seen."""

from collections.abc import Iterator

from farm.checks.base import Check
from farm.checks.registry import builtin_checks
from farm.model.result import StageResult
from farm.model.verdict import CheckReport, Finding
from farm.reports.summary import Line
from farm.util.excerpts import printable
from farm.util.masking import shorten

# A check that is not listed is shown by its name and its note.
_EXAMINES = {
    "assert": "your assertions",
    "baseline": "the curves, against earlier runs",
    "checkpoint": "the final checkpoint",
    "data": "the batches and their targets",
    "exit": "how the command ended",
    "finite": "whether the loss and the gradients are finite",
    "grad_norm": "the size of the gradients",
    "grad_sync": "gradient accumulation",
    "inference": "the outputs of inference",
    "loop": "the order of the training loop's calls",
    "loss_drop": "the fall of the loss",
    "memory": "the use of memory",
    "modes": "train and eval modes",
    "progress": "the progress from step to step",
    "rank_sync": "agreement between ranks",
    "resume": "the resumed state",
    "reward": "the course of the reward",
    "speed": "the time of a step",
    "state_keys": "the loading of saved weights",
    "timeout": "the time limit",
    "weights": "whether every parameter trains",
}
_MESSAGE_LENGTH = 200


def _subject(check: str) -> str:
    return f"{_EXAMINES[check]} ({check})" if check in _EXAMINES else check


def _why_unseen(report: CheckReport) -> str:
    check = builtin_checks().get(report.name, Check)
    if report.status == "learning" and "past-runs" in check.needs:
        return "it takes a suite, and `farm run --repeat 3`"
    if report.note or report.status == "learning":
        return report.note or "there are no earlier runs to compare with"
    return f"the run never gave {check.looks_for}"


def _faults(findings: list[Finding]) -> list[str]:
    """Their whole text is further up, with the cause and the log."""
    return [f"{_subject(each.check)}: {shorten(' '.join(each.message.split()), _MESSAGE_LENGTH)}" for each in findings]


def review(stage: StageResult) -> Iterator[Line]:
    if not stage.checks:
        return
    faulted = {each.check for each in stage.findings + stage.warnings}
    others = [each for each in stage.checks if each.name not in faulted]
    right = [_subject(each.name) + (each.note and f": {each.note}") for each in others if each.status == "passed"]
    unseen = [f"{_subject(each.name)}: {_why_unseen(each)}" for each in others if each.status != "passed"]
    is_whole = stage.status == "passed" and not stage.bounded
    so_far = "" if is_whole or stage.last_step is None else f", up to step {stage.last_step}"
    sections = (
        (f"Found right{so_far}", right, "passed"),
        ("Could not be seen", unseen, "detail"),
        ("Usually wrong, but may be meant", _faults(stage.warnings_to_show), "note"),
        ("Found wrong", _faults([each for each in stage.findings if each.check != "farm"]), "regressed"),
    )
    yield "", ""
    for title, lines, tone in sections:
        if lines:
            yield f"{title}:", tone
            yield from ((printable(f"  - {line}"), "") for line in lines)
