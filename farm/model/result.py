"""What result.json holds. Later releases may add fields, but no field may change its meaning."""

import secrets
import time
from dataclasses import dataclass, field

from farm.model.verdict import Cause, CheckReport, Finding, Status, Verdict, worst

FORMAT = 1


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(6)}"


@dataclass(kw_only=True)
class Attempt:
    """One try at a stage. Times are seconds since the epoch."""

    started: float
    ended: float | None = None
    status: Status = "running"
    message: str = ""
    nodes: list[str] = field(default_factory=list)
    devices: list[list[str]] = field(default_factory=list)
    """Each node's GPU ids."""


@dataclass(kw_only=True)
class ComparisonSummary:
    """How a whole run compares with other runs. The stage's comparison.json has all that differs."""

    outcome: str = "unknown"
    """`identical`, `noise`, `different` or `unknown`. It is never `identical` if a later loss differs."""
    summary: str = ""
    against: list[str] = field(default_factory=list)
    updates: int = 0
    """How many updates were compared part by part. After those, only the losses were."""
    causes: list[Cause] = field(default_factory=list)
    """The first differences that follow from no other. A stage that passed may have some too."""


@dataclass(kw_only=True)
class StageResult:
    name: str
    kind: str = "train"
    status: Status = "pending"
    last_step: int | None = None
    steps: int | None = None
    """The last step that it was to reach."""
    stopped_early: bool = False
    bounded: bool = False
    """True if `exit_after` ended it."""
    exit_after: int | None = None
    steps_saved: int = 0
    gpus: float = 0
    """The number of GPUs, over all its nodes."""
    gpu_seconds_saved: float = 0
    attempts: int = 0
    attempt_log: list[Attempt] = field(default_factory=list)
    flaky: bool = False
    reason: str = ""
    """Why it waits, or was skipped or cancelled."""
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    """What is usually wrong but may be meant. Under `--strict`, each is a finding too."""
    waived: list[Finding] = field(default_factory=list)
    """Findings that did not fail the stage, because `farm accept` was given a run that had them too."""
    causes: list[Cause] = field(default_factory=list)
    """What may explain the findings and warnings, likeliest first."""
    comparison: ComparisonSummary | None = None
    """None if there was no trusted run to compare with."""
    checks: list[CheckReport] = field(default_factory=list)
    series: dict[str, str] = field(default_factory=dict)
    """The name of the series that was taken for each kind, such as `loss`."""
    no_baseline: str = ""
    """Why the stage could not be compared with trusted runs, if it could not."""
    untrusted: str = ""
    """Why the stage was kept out of the baseline although it passed, if it was."""
    notices: list[str] = field(default_factory=list)
    last_good_run: str | None = None
    last_good_commit: str | None = None
    first_bad: str | None = None
    """The commit that bisecting named."""
    changes: list[str] = field(default_factory=list)
    """For a failed stage, the code and packages that differ from the last good run."""
    changed_packages: list[str] = field(default_factory=list)
    """Those of `changes` that are packages."""
    hardware: str = ""
    folder: str | None = None
    """The folder with its log and events, relative to the run folder."""
    checkpoint: str | None = None
    """The checkpoint's path on the stage's first node."""
    links: dict[str, str] = field(default_factory=dict)
    sketch: list[float] = field(default_factory=list)
    """A few values of the loss, or in RL of the reward, for a sparkline."""

    @property
    def seconds(self) -> float:
        return sum((attempt.ended or time.time()) - attempt.started for attempt in self.attempt_log)

    @property
    def failed(self) -> bool:
        """True if the job is at fault, as opposed to the farm or the cluster."""
        return self.status in ("regressed", "crashed")

    @property
    def warnings_to_show(self) -> list[Finding]:
        """The warnings that `--strict` has not already listed among the findings."""
        return [warning for warning in self.warnings if warning not in self.findings]

    def add_error(self, code: str, message: str) -> None:
        """Records that the farm cannot vouch for the stage. A failure stands, but a pass becomes an `error`."""
        self.findings.append(Finding(check="farm", code=code, message=message))
        if self.status == "passed":
            self.status = "error"

    def apply_verdict(self, verdict: Verdict) -> None:
        self.status, self.last_step, self.series = verdict.status, verdict.last_step, verdict.series
        self.bounded, self.no_baseline = verdict.bounded, verdict.no_baseline
        self.findings, self.checks = verdict.findings, verdict.checks
        self.warnings, self.waived, self.causes = verdict.warnings, verdict.waived, verdict.causes
        self.exit_after = verdict.exit_after
        self.links = self.links | verdict.links
        curve = verdict.trace.curves.get(verdict.series.get("reward", "")) or verdict.trace.loss
        self.sketch = curve.sketch() if curve else []
        self.notices += [notice for notice in verdict.notices if notice not in self.notices]


@dataclass(kw_only=True)
class JobResult:
    name: str
    status: Status = "pending"
    stages: list[StageResult] = field(default_factory=list)
    kept_from: str | None = None
    """The earlier run that this result is from, if `--rerun-failed` did not run the job again."""
    kept_commit: str | None = None
    """That run's commit."""


@dataclass(kw_only=True)
class RunResult:
    format: int = FORMAT
    run: str = field(default_factory=new_run_id)
    status: Status = "pending"
    suite: str = ""
    suite_path: str | None = None
    commit: str | None = None
    dirty: bool = False
    """True if tracked files differed from the commit."""
    base: str | None = None
    """For `farm compare`, the commit that the run was judged against."""
    recorded: bool = False
    """True if the run is stored in the history."""
    started: float = field(default_factory=time.time)
    ended: float | None = None
    interrupted: bool = False
    notices: list[str] = field(default_factory=list)
    jobs: list[JobResult] = field(default_factory=list)

    def own_jobs(self) -> dict[str, JobResult]:
        """The jobs of this very run by name, without those that were kept from an earlier one."""
        return {job.name: job for job in self.jobs if job.kept_from is None}

    def all_stages(self) -> list[tuple[JobResult, StageResult]]:
        return [(job, stage) for job in self.jobs for stage in job.stages]

    def close_unfinished(self, status: Status, reason: str, at: float | None = None) -> None:
        for _, stage in self.all_stages():
            if stage.status in ("pending", "running"):
                stage.status, stage.reason = status, reason
                for attempt in stage.attempt_log[-1:]:
                    if attempt.ended is None:
                        attempt.status, attempt.ended = status, at or time.time()

    def update_job_statuses(self) -> None:
        for job in self.jobs:
            job.status = worst(stage.status for stage in job.stages)

    def update_status(self) -> None:
        """Gives each job the worst status of its stages, and the run the worst status of its jobs."""
        self.update_job_statuses()
        self.status = worst(job.status for job in self.jobs)

    @property
    def exit_status(self) -> int:
        if self.interrupted:
            return 130
        return {"passed": 0, "regressed": 1, "crashed": 1}.get(self.status, 3)
