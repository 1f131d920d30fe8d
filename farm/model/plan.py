"""A sweep as plain data: what `farm.suite` makes of a file, and all that the driver needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.model.context import StageInfo
from farm.util.text import plural, show_bytes


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a stage holds on each of its nodes."""

    cpus: float = 1
    gpus: float = 0
    memory: int = 0
    """Bytes."""
    accelerator: str | None = None
    nodes: int = 1

    def __str__(self) -> str:
        parts = [plural(self.gpus, f"{self.accelerator or ''} GPU".strip())] if self.gpus else []
        parts.append(plural(self.cpus, "CPU"))
        parts += [show_bytes(self.memory)] if self.memory else []
        return ", ".join(parts) + (f" on each of {self.nodes} nodes" if self.nodes > 1 else "")


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """`${{ matrix.* }}` and `${{ job.name }}` are filled in everywhere but in `run`; the node fills the rest."""

    name: str
    run: str
    """Unexpanded, as the suite has it."""
    info: StageInfo = field(default_factory=StageInfo)
    needs: tuple[str, ...] = ()
    resumes: str | None = None
    """For a resume stage, the nearest train or resume stage that it needs, directly or not."""
    resources: Resources = field(default_factory=Resources)
    gpus_written: float = 0
    """On each node, whatever `--cpu` has made of `resources`: launchers take it for their process count."""
    processes: int | None = None
    """Per node. None where the suite does not write it."""
    env: dict[str, str] = field(default_factory=dict)
    """The suite's, the job's and the stage's, merged."""
    timeout: float | None = None
    grace: float = 2.0
    """Seconds between SIGTERM and SIGKILL."""
    retries: int = 2
    """After a lost node or actor, or a port clash."""
    retry_failures: int = 0
    """After a regression or a crash. A pass is then labelled flaky."""
    checks: dict[str, Any] = field(default_factory=dict)
    """As written, and known to be valid."""
    patterns: tuple[str, ...] = ()
    """The user's regular expressions for log lines."""
    metrics: tuple[str, ...] = ()
    """Paths or globs of metric files to follow."""
    probe: bool = True


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    name: str
    """With its matrix values: `gpt[zero=1]`."""
    stages: tuple[StagePlan, ...]
    """Each comes after those that it needs."""
    matrix: dict[str, str] = field(default_factory=dict)
    setup: str | None = None
    """Unexpanded. Runs once on each node that the job uses, before its first stage there."""
    python: str | None = None
    packages: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    """Names of variables whose values the job gets and no output shows."""


@dataclass(frozen=True, kw_only=True)
class WandbPlan:
    project: str
    entity: str | None = None
    mode: str | None = None
    """`online` or `offline`; None leaves it to WANDB_MODE."""
    checkpoint: bool = False
    """Upload each passing stage's final checkpoint as an artifact."""


@dataclass(frozen=True, kw_only=True)
class Copy:
    """The plan's folder lies in a copy of a repository, which must win over the original."""

    root: Path
    original: Path


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    folder: Path
    """Where commands run."""
    jobs: tuple[JobPlan, ...]
    path: Path | None = None
    """The suite file, where there is one."""
    custom_checks: dict[str, str] = field(default_factory=dict)
    """The source text of each file that `checks` names."""
    storage: str | None = None
    """A path or URI through which `job.dir` passes between nodes."""
    concurrency: str | None = None
    wandb: WandbPlan | None = None
    webhook: str | None = None
    """The name of the variable that holds a Slack-compatible URL."""
    copy_of: Copy | None = None
    warnings: tuple[str, ...] = ()

    @property
    def storage_location(self) -> str | None:
        """`storage` as a URI or an absolute path."""
        return self.storage and (self.storage if "://" in self.storage else str(self.folder / self.storage))
