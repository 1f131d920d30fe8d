"""A suite as plain data, ready for the driver. Fields that are named like a suite's keys mean the same."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.model.context import StageInfo
from farm.util.text import plural, show_bytes

MAX_SEED = 2**32 - 1
"""Neither NumPy nor PYTHONHASHSEED takes a larger one."""


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a stage holds on each of its nodes."""

    cpus: float = 1
    gpus: float = 0
    memory: int = 0
    """In bytes."""
    accelerator: str | None = None
    nodes: int = 1

    def __str__(self) -> str:
        parts = [plural(self.gpus, f"{self.accelerator or ''} GPU".strip())] if self.gpus else []
        parts.append(plural(self.cpus, "CPU"))
        parts += [show_bytes(self.memory)] if self.memory else []
        return ", ".join(parts) + (f" on each of {self.nodes} nodes" if self.nodes > 1 else "")


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """The matrix values and the job's name are filled in, except in `run`. The node fills in other placeholders."""

    name: str
    run: str
    """The command as the suite has it, with its placeholders."""
    info: StageInfo = field(default_factory=StageInfo)
    needs: tuple[str, ...] = ()
    resumes: str | None = None
    """For a resume stage, the nearest train or resume stage that it needs, directly or not."""
    resources: Resources = field(default_factory=Resources)
    gpus_written: float = 0
    """The GPUs on each node that the suite asks for, even under `--cpu`. Launchers use it as their process count."""
    cpus_written: bool = True
    """False if the suite gives no `cpus`, so that a stage with GPUs gets their share of its node's."""
    processes: int | None = None
    """Copies of the command on each node, or None if the suite does not say."""
    env: dict[str, str] = field(default_factory=dict)
    """The variables of the suite, the job and the stage, merged."""
    timeout: float | None = None
    grace: float = 2.0
    retries: int = 2
    retry_failures: int = 0
    checks: dict[str, Any] = field(default_factory=dict)
    """The checks' settings as written, already validated."""
    patterns: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    probe: bool = True
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    name: str
    """The name with its matrix values, as in `gpt[zero=1]`."""
    stages: tuple[StagePlan, ...]
    """Each stage comes after the stages that it needs."""
    matrix: dict[str, str] = field(default_factory=dict)
    setup: str | None = None
    container: str | None = None
    mounts: tuple[str, ...] = ()
    python: str | None = None
    packages: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class WandbPlan:
    project: str
    entity: str | None = None
    mode: str | None = None
    checkpoint: bool = False


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Which run folders stay. With both fields, a run goes only if neither keeps it."""

    keep: int | None = None
    older_than: float | None = None


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A copy of a repository at another revision. Jobs must import their code from it, not from the original."""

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
    concurrency: str | None = None
    wandb: WandbPlan | None = None
    webhook: str | None = None
    prune: Retention | None = None
    secrets: tuple[str, ...] = ()
    """The secret variables of the whole suite, which stay here when `jobs` is narrowed or `webhook` dropped."""
    kept_jobs: tuple[str, ...] = ()
    """The jobs whose results and files stay in the run folder from the run before, under `--rerun-failed`."""
    copy_of: Copy | None = None
    warnings: tuple[str, ...] = ()

    @property
    def storage_location(self) -> str | None:
        """`storage` as a URI or an absolute path."""
        return self.storage and (self.storage if "://" in self.storage else str(self.folder / self.storage))
