"""How to run a plan."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path | None = None
    address: str | None = None
    num_cpus: int | None = None
    num_gpus: int | None = None
    wait_for_nodes: float | None = None
    """Seconds. None waits only where an autoscaler could add a node that fits."""
    fail_fast: bool = False
    history: str | None = None
    use_history: bool = True
    record: bool = True
    require_baseline: bool = False
    repeat: int = 1
    bisect_budget: float | None = None
    """Seconds for finding the commits behind new failures. None does not look."""
    echo: bool = False
    """Show the stages' own output, in place of the live table."""
    run_id: str | None = None
    commit: str | None = None
    """For a copy that has no repository of its own."""
    dirty: bool = False
