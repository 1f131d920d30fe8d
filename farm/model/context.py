"""What a check is told, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from farm.model.curve import Curve

StageKind = Literal["train", "resume", "convert", "infer", "command"]
MIN_RUNS = 3
"""How many trusted runs make a baseline."""
RECENT_RUNS = 10
DEFAULT_STALL, DEFAULT_STARTUP = 600.0, 1800.0


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    """What the suite expects of a stage. Paths may still hold `${{ job.dir }}`."""

    kind: StageKind = "train"
    profile: Literal["supervised", "rl"] = "supervised"
    steps: int | None = None
    from_step: int | None = None
    exit_after: int | None = None
    stall: float | None = None
    """Seconds. None where the suite does not say; DEFAULT_STALL then holds for training."""
    startup: float | None = None
    checkpoint: str | None = None
    source_checkpoint: str | None = None
    """For a convert stage, that of the nearest earlier stage that names one."""
    outputs: tuple[str, ...] = ()
    series: dict[str, str] = field(default_factory=dict)
    """The user's names for `loss`, `eval_loss`, `grad_norm`, `lr` and `step`."""
    resumed_at: tuple[int, ...] = ()
    """The `from_step` of each later stage that resumes this one."""

    @property
    def trains(self) -> bool:
        return self.kind in ("train", "resume")

    def is_cut_short(self, step: int | None, steps_run: int) -> bool:
        """True if `exit_after` was reached before the stage's last step."""
        unfinished = self.steps is None or (step or 0) < self.steps
        return self.exit_after is not None and steps_run >= self.exit_after and unfinished


@dataclass(kw_only=True)
class Trace:
    """What one run of a stage leaves for later ones to be compared with."""

    run: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)
    leads: dict[str, str] = field(default_factory=dict)
    """The series taken for each kind, by the kind's value."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What each check's `remember` returned, by the check's name."""

    @property
    def loss(self) -> Curve | None:
        return self.curves.get(self.leads.get("loss") or self.leads.get("eval_loss", ""))


@dataclass(kw_only=True)
class Baseline:
    """A stage's trusted past. Lists run from oldest to newest."""

    recent: list[Trace] = field(default_factory=list)
    """The last ten since the latest accepted run, which is among them until ten newer ones exist."""
    anchor: list[Trace] = field(default_factory=list)
    """The level that creep is measured from: the earliest three, counted from the accepted run."""
    accepted: Trace | None = None
    """The latest accepted run. It may have been stopped part-way."""
    earlier: list[Trace] = field(default_factory=list)
    """Up to ten from one normal before the accepted run: their spread still holds, their level does not."""

    @classmethod
    def of(cls, traces: list[Trace]) -> Baseline:
        """From runs that are all trusted, oldest first."""
        return cls(recent=traces[-RECENT_RUNS:], anchor=traces[:MIN_RUNS])


@dataclass(frozen=True, kw_only=True)
class Context:
    stage: StageInfo = field(default_factory=StageInfo)
    baseline: Baseline = field(default_factory=Baseline)
    original: Trace | None = None
    """For a resume stage, the run that it resumes."""
    checks: dict[str, Any] = field(default_factory=dict)
    """The stage's `checks` mapping as the user wrote it."""
    custom_checks: dict[str, str] = field(default_factory=dict)
    """The source text of the files that hold the user's own checks, by the path that `checks` gives."""
    strict: bool = False
    """True under `--strict`, where a warning fails the stage."""


@dataclass(frozen=True)
class Ending:
    how: Literal["finished", "bounded", "stopped", "crashed", "timeout", "cancelled"] = "finished"
    """`finished`: exit 0, or a saved log's end. `bounded`: by `exit_after`. `stopped`: by a finding."""
    message: str = ""
    """For a crash or a timeout, what happened."""
    code: str = ""
    """For a crash or a timeout, the code of its finding."""
    observed: int | float | str | None = None
    """The exception's name, the signal's name or the exit status; for a timeout, its seconds."""

    @property
    def complete(self) -> bool:
        """The stage ran as far as it was meant to, so what is absent now counts against it."""
        return self.how in ("finished", "bounded")
