"""What judging one stage gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from farm.checks.context import Trace

Status = Literal["pending", "running", "passed", "regressed", "crashed", "error", "skipped", "cancelled"]
_WORST_FIRST: tuple[Status, ...] = ("regressed", "crashed", "error", "cancelled", "skipped", "passed")


def worst(statuses: Iterable[Status]) -> Status:
    """The status of a whole, from those of its parts."""
    present = set(statuses)
    if present <= {"pending"}:
        return "pending"
    if present & {"pending", "running"}:
        return "running"
    return next(status for status in _WORST_FIRST if status in present)


@dataclass(kw_only=True)
class Finding:
    check: str
    """A check's name; or `exit`, `timeout` or `farm` for a stage that crashed or could not be judged."""
    step: int | None = None
    message: str
    series: str | None = None
    detail: str = ""
    """More than fits in a sentence: stacks, or a long list of keys."""
    stall: bool = False
    line: int | None = None
    log: list[str] = field(default_factory=list)
    """The lines of the stage's log around it."""


@dataclass(kw_only=True)
class CheckReport:
    name: str
    status: Literal["passed", "failed", "not run", "learning"]
    judged: int = 0
    note: str = ""


def _empty_trace() -> Trace:
    from farm.checks.context import Trace

    return Trace()


@dataclass(kw_only=True)
class Verdict:
    status: Status
    last_step: int | None = None
    bounded: bool = False
    step_seconds: float = 0.0
    """The mean, where the steps had times."""
    findings: list[Finding] = field(default_factory=list)
    checks: list[CheckReport] = field(default_factory=list)
    series: dict[str, str] = field(default_factory=dict)
    """Which series was taken for what."""
    notices: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    trace: Trace = field(default_factory=_empty_trace)
    extremes: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """By series, the highest and lowest points that thinning took out of its curve."""
    charts: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    """What each check expected, by check and series."""
