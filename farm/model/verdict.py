"""What judging one stage gives: a status, and the findings, warnings and causes behind it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from farm.model.causes import Cause, Comparison
from farm.model.context import Trace
from farm.util.masking import KNOWN

__all__ = ["Cause", "CheckReport", "Finding", "Status", "Value", "Verdict", "worst"]

Status = Literal["pending", "running", "passed", "regressed", "crashed", "error", "skipped", "cancelled"]
Value = int | float | str | list[int | float | str | None] | None
"""An observed or expected value. It must be strict JSON, so NaN and infinities are written as text."""
WORST_FIRST: tuple[Status, ...] = ("regressed", "crashed", "error", "cancelled", "skipped", "passed")


def worst(statuses: Iterable[Status]) -> Status:
    """The status of a job or a run, given the statuses of its parts."""
    present = set(statuses)
    if present <= {"pending"}:
        return "pending"
    if present & {"pending", "running"}:
        return "running"
    return next(status for status in WORST_FIRST if status in present)


@dataclass(kw_only=True)
class Finding:
    """One thing that is wrong with a stage. A warning has the same fields."""

    check: str
    """The check's name; or `exit`, `timeout`, `setup` or `farm` if the stage crashed or could not be judged."""
    code: str = ""
    """A stable name for the kind of failure, such as `above-band`. Programs read this, and people the message."""
    step: int | None = None
    series: str | None = None
    observed: Value = None
    expected: Value = None
    """A value, or a range as `[low, high]` with None for an open end."""
    message: str
    detail: str = ""
    """What does not fit in a sentence, such as stacks or a long list of keys."""
    stall: bool = False
    """True if the stage hangs, so that its stacks are taken before it is stopped."""
    line: int | None = None
    log: list[str] = field(default_factory=list)
    """The lines of the stage's log around `line`."""
    accepted_in: str | None = None
    """For a waived finding, the run whose acceptance waives it."""
    cause: Cause | None = None
    """What the check itself saw to be at fault, if it saw more than a symptom."""


@dataclass(kw_only=True)
class CheckReport:
    name: str
    status: Literal["passed", "failed", "not run", "learning"]
    judged: int = 0
    """How many values the check looked at."""
    note: str = ""


@dataclass(kw_only=True)
class Verdict:
    status: Status
    last_step: int | None = None
    bounded: bool = False
    """True if `exit_after` ended the stage."""
    exit_after: int | None = None
    """The stage's `exit_after`, which may have grown in a trial."""
    step_seconds: float = 0.0
    """The mean time of a step, or 0 if the steps had no times."""
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    waived: list[Finding] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    comparison: Comparison | None = None
    """How the run's record compares with those of trusted runs. None if it has no record."""
    checks: list[CheckReport] = field(default_factory=list)
    series: dict[str, str] = field(default_factory=dict)
    """The name of the series that was taken for each kind, such as the loss."""
    series_reasons: list[str] = field(default_factory=list)
    """For farm.log, one sentence for each of `series` that says why it was chosen."""
    no_baseline: str = ""
    """Why the stage could not be compared with trusted runs, if it could not. `--require-baseline` reads it."""
    untrusted: str = ""
    """Why a run that passed must not join the baseline, if it must not."""
    notices: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    trace: Trace = field(default_factory=Trace)
    extremes: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """For each series, the highest and lowest points that thinning removed from its curve."""
    charts: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    """The range that each check expected, by check and series."""

    def masked(self) -> "Verdict":
        """Masks the secrets in its text. Events have none, but a user's own check may read one and quote it."""
        for name in ("findings", "warnings", "waived", "causes", "comparison", "checks", "notices", "links"):
            setattr(self, name, KNOWN.value(getattr(self, name)))
        self.trace.facts = KNOWN.value(self.trace.facts)
        return self
