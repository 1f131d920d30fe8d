"""How causes are worded, so that every report puts the same one on the failure's own line."""

from collections.abc import Iterator

from farm.model.causes import Cause
from farm.model.result import StageResult
from farm.model.verdict import Finding
from farm.util.masking import shorten

_ONE_LINE = 600


def _sentence(text: str) -> str:
    text = text.rstrip()
    return text if not text or text.endswith((".", "?", "!")) else f"{text}."


def _with_source(text: str, cause: Cause) -> str:
    if cause.change:
        return f"{_sentence(text)} {cause.change}".lstrip()
    return f"{text.rstrip('.')} ({cause.source})" if cause.source not in text else text


def describe_cause(cause: Cause, label: str = "cause") -> str:
    text = _with_source(cause.message, cause)
    is_said = all(name in cause.message for name in cause.where.split(": "))
    about = cause.part if is_said else f"{cause.part}, {cause.where}"
    return f"{label} ({about}): {text}" if label else f"{about}: {text}"


def _own_cause(stage: StageResult, finding: Finding) -> Cause | None:
    """The cause that the check named in the finding's own words."""
    return next((cause for cause in stage.causes if cause.message == finding.message), None)


def _leading_cause(stage: StageResult) -> Cause | None:
    """The first cause, if it adds something to the first finding."""
    if not stage.findings or not stage.causes or stage.findings[0].check == "farm":
        return None
    first = stage.causes[0]
    return None if first.part == "unknown" or first.message == stage.findings[0].message else first


def cause_of(stage: StageResult, finding: Finding) -> Cause | None:
    """The cause whose code is shown with a finding or a warning."""
    is_first = stage.causes and stage.findings and finding is stage.findings[0]
    return stage.causes[0] if is_first else _own_cause(stage, finding)


def with_cause(stage: StageResult, finding: Finding, length: int | None = None) -> str:
    """A finding's or a warning's message. The first finding's goes on with the first cause.

    `length` cuts the message itself, so that a long one cannot push the cause out of a report with little room.
    """
    text, own = finding.message if length is None else shorten(finding.message, length), _own_cause(stage, finding)
    text = _with_source(text, own) if own else text
    if (cause := _leading_cause(stage)) and finding is stage.findings[0]:
        return f"{_sentence(text)} {describe_cause(cause, 'Cause')}"
    return text


def failure_line(stage: StageResult) -> str:
    """Why a stage did not pass, for a place that has room for one line."""
    return with_cause(stage, stage.findings[0], _ONE_LINE) if stage.findings else stage.reason


def other_causes(stage: StageResult) -> list[Cause]:
    """The causes that are on no finding's or warning's line."""
    leading, said = _leading_cause(stage), {each.message for each in stage.findings + stage.warnings}
    others = [cause for cause in stage.causes if cause is not leading and cause.message not in said]
    # That nothing is known is worth a line for a regression, but a crash or a warning speaks for itself.
    return [cause for cause in others if cause.part != "unknown" or cause.change or stage.status == "regressed"]


def without_cause(summary: str, causes: list[Cause]) -> str:
    """A comparison's summary, for a place where its cause is on the next line anyway."""
    return summary.removesuffix(f": {causes[0].message.rstrip('.')}") if causes else summary


def hunks(causes: list[Cause]) -> list[str]:
    return list(dict.fromkeys(cause.hunk for cause in causes if cause.hunk))


def hunk_lines(hunk: str, indent: str = "  ") -> Iterator[tuple[str, str]]:
    """Each line with its tone."""
    for line in hunk.splitlines():
        tone = "detail" if line.startswith(("--- a/", "+++ b/")) else {"+": "added", "-": "removed"}.get(line[:1])
        yield indent + line, tone or "detail"
