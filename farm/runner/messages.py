"""What the driver and a runner tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from farm.model.plan import JobPlan, StagePlan

Listing = dict[str, tuple[int, int]]
"""A folder's entries, each with its size and time of change. A folder's size is -1."""


@dataclass(frozen=True, kw_only=True)
class LocalPaths:
    """For a runner on the driver's own node, which works in the user's folders."""

    folder: Path
    home: Path
    stage_folder: Path
    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class AttemptSpec:
    """One attempt at a stage, on one of its nodes."""

    key: str
    run: str
    job: JobPlan
    stage: StagePlan
    generation: int
    """How often the job has started over. Each time it gets a new folder."""
    node_rank: int
    here: LocalPaths | None
    shipment: Any = None
    """Elsewhere, a reference to the suite's folder as an archive."""
    subfolder: str = "."
    """Where in the shipment, or in a repository's copy, commands run."""
    original: str | None = None
    """The repository of which the folder is a copy."""
    secrets: dict[str, str] = field(default_factory=dict)
    """Those of the whole suite: all are masked, and the job gets its own."""
    storage: str | None = None
    stored: tuple[str, ...] = ()
    """The archives in `storage` that earlier stages left, in order."""
    roll_back_to: Listing | None = None


@dataclass(frozen=True, kw_only=True)
class Prepared:
    address: str = ""
    host: str = ""
    port: int = 0
    devices: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)
    listing: Listing = field(default_factory=dict)
    clean: bool = True
    """False where an earlier attempt changed files that cannot be put back."""
    failure: Outcome | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    how: Literal["finished", "bounded", "stopped", "crashed", "timeout", "cancelled", "lost", "error"]
    message: str = ""
    event_bytes: int = 0
    checkpoint: str | None = None
    stored: str | None = None
    closed: bool = False
    """The runner has nothing more to give, and is ready for another stage."""
