"""How to run a plan. Most fields are the flags of `farm run`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from farm.driver.allocation import Allocation
from farm.driver.interruption import Interruption
from farm.model.paths import RunFolder
from farm.model.result import RunResult
from farm.reports.observer import Observer


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path | None = None
    address: str | None = None
    num_cpus: int | None = None
    num_gpus: int | None = None
    cpu: bool = False
    wait_for_nodes: float | None = None
    """Seconds to wait for nodes that fit. With None, a stage waits only if an autoscaler could add one."""
    fail_fast: bool = False
    strict: bool = False
    history: str | None = None
    use_history: bool = True
    record: bool = True
    require_baseline: bool = False
    repeat: int = 1
    bisect_budget: float | None = None
    """Seconds to spend on finding the commits behind new failures. With None, they are not looked for."""
    run_id: str | None = None
    commit: str | None = None
    """The commit of a folder that was copied without its repository."""
    dirty: bool = False
    folder_in_repository: Path | None = None
    """For such a copy, the suite's folder in a repository that has the commits to bisect."""
    stop_request: Path | None = None
    """For a submitted run, a file that stops it by appearing. Unlike the run folder's, it outlasts each repeat."""
    before_repeat: Callable[[RunFolder], None] = lambda folder: None
    """Is given the folder of a run that has ended, before the next repeat begins."""
    display: Callable[[RunResult, RunFolder], Observer] = lambda result, folder: Observer()
    """Makes what shows a run to the user. By default nothing is shown."""
    say: Callable[[str], None] = lambda text: None
    """Takes the progress messages of a comparison or a bisection."""
    interruption: Interruption = field(default_factory=Interruption)
    allocation: Allocation | None = field(default_factory=Allocation.current)

    @property
    def is_remote(self) -> bool:
        """True if the driver is to run on a cluster's head, through Ray's jobs API."""
        return (self.address or "").startswith(("http://", "https://"))
