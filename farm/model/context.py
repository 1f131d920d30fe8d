"""What a check knows before a stage begins, and how the stage ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from farm.model.curve import Curve
from farm.util.advice import Caller

StageKind = Literal["train", "resume", "convert", "infer", "command"]
Profile = Literal["auto", "supervised", "rl"]
MIN_RUNS = 3
"""How many trusted runs make a baseline."""
RECENT_RUNS = 10
DRIFT_RUNS = 100
"""How many trusted runs are searched for drift."""
COSTS = ("step_seconds", "host_memory", "gpu_memory")
"""The numbers that a stage has one of, and that have trends as its series do."""
DEFAULT_STALL, DEFAULT_STARTUP = 600.0, 1800.0


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    """What the suite expects of a stage. Paths may still hold `${{ job.dir }}`."""

    kind: StageKind = "train"
    profile: Profile = "auto"
    """What the suite says. Checks ask `stream.family`, which also recognises a run from what it does."""
    steps: int | None = None
    from_step: int | None = None
    exit_after: int | None = None
    open_ended: bool = False
    """True if `exit_after` may grow until the checks have enough to judge, as in the trial of `farm init`."""
    stall: float | None = None
    """In seconds. If the suite gives none, DEFAULT_STALL applies to stages that train."""
    startup: float | None = None
    checkpoint: str | None = None
    source_checkpoint: str | None = None
    """For a convert stage, the checkpoint of the nearest earlier stage that names one."""
    outputs: tuple[str, ...] = ()
    series: dict[str, str] = field(default_factory=dict)
    """The user's names for `loss`, `eval_loss`, `reward`, `grad_norm`, `lr` and `step`."""
    is_resumed: bool = False
    """True if a later stage resumes this one."""
    resumed_at: tuple[int, ...] = ()
    """The `from_step` of each later stage that resumes this one."""
    caller: Caller = "suite"
    """How these settings were given, so that advice can name the key, the flag or the argument."""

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
    """The name of the series that was taken for each kind, such as `loss`."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What each check's `remember` returned, by the check's name."""

    @property
    def loss(self) -> Curve | None:
        return self.curves.get(self.leads.get("loss") or self.leads.get("eval_loss", ""))


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """A finding of an accepted run, which later runs may repeat. The history stores these fields by name."""

    run: str
    check: str
    code: str
    series: str | None = None
    step: int | None = None
    observed: Any = None
    expected: Any = None
    reach: list[float] | None = None
    """The lowest and highest value of the fault in a whole run, if it has values. None until there is such a run."""


class Measurement(NamedTuple):
    """One number of one past run."""

    run: str
    commit: str | None
    value: float
    shape: tuple[int, int] | None = None
    """For the `tail` of a series, the number of its points and its last step."""


@dataclass(kw_only=True)
class Baseline:
    """A stage's trusted runs. Each list goes from oldest to newest."""

    recent: list[Trace] = field(default_factory=list)
    """The last ten runs, going back no further than the latest accepted run."""
    anchor: list[Trace] = field(default_factory=list)
    """The first three runs from the latest accepted run on. Slow drift is measured against them."""
    accepted: Trace | None = None
    """The latest accepted run. It may have been stopped part-way."""
    earlier: list[Trace] = field(default_factory=list)
    """Up to ten runs from before the acceptance. They show how much runs vary, until `recent` has ten."""
    waivers: list[Waiver] = field(default_factory=list)
    trends: dict[str, list[Measurement]] = field(default_factory=dict)
    """By series, its tail in up to DRIFT_RUNS runs since the latest acceptance."""
    costs: dict[str, list[Measurement]] = field(default_factory=dict)
    """The COSTS of those runs."""

    @classmethod
    def of(cls, traces: list[Trace]) -> Baseline:
        """Makes a baseline from trusted runs, given oldest first."""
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
    has_real_gpus: bool = False
    """True if the suite asks for GPUs, and the stage got ones that are not merely logical."""
    code: str = ""
    """A digest of the code, the packages and the stage's variables. Empty if they are not known."""


@dataclass(frozen=True)
class Ending:
    how: Literal["finished", "bounded", "stopped", "crashed", "timeout", "cancelled"] = "finished"
    """`finished` is exit status 0 or the end of a saved log. `exit_after` gives `bounded`, and a finding `stopped`."""
    message: str = ""
    """For a crash or a timeout, what happened."""
    code: str = ""
    """For a crash or a timeout, the code of its finding."""
    observed: int | float | str | None = None
    """The exception's name, the signal's name or the exit status; for a timeout, its seconds."""

    @property
    def complete(self) -> bool:
        """True if the stage ran as far as it was meant to, so that anything still missing counts against it."""
        return self.how in ("finished", "bounded")
