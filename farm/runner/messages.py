"""The plain data that the driver and a runner exchange."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from farm.model.plan import JobPlan, StagePlan

Listing = dict[str, tuple[int, int]]
"""The entries of a folder, each with its size and modification time. A subfolder has size -1."""


class Actor(Protocol):
    """A runner or the monitor in another process. Calls raise Lost if it is gone, and FarmError if it has a bug."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Blocks until the method returns."""

    async def call_async(self, method: str, *arguments: Any) -> Any: ...

    def send(self, method: str, *arguments: Any) -> None:
        """Starts the method, and ignores its result."""


@dataclass(frozen=True)
class NodeInfo:
    id: str
    address: str
    machine: str
    """The processor's architecture, such as x86_64."""
    devices: list[str]
    """The ids of the GPUs that the runner holds."""


@dataclass(frozen=True, kw_only=True)
class LocalPaths:
    """The user's own folders and variables, which a runner on the driver's node uses directly."""

    folder: Path
    home: Path
    stage_folder: Path
    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Hidden:
    """The secrets of the whole suite and of the farm."""

    names: frozenset[str] = frozenset()
    """The variables that a job gets only if it declares them."""
    values: frozenset[str] = frozenset()
    """A variable of any name that holds one of these is withheld too."""
    masked: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class AttemptSpec:
    """What one node needs to know for one attempt at a stage."""

    key: str
    """Names the attempt in calls to the monitor and the runners."""
    run: str
    job: JobPlan
    stage: StagePlan
    generation: int
    """How often the job has started over. It gets a new folder each time."""
    node_rank: int
    local: LocalPaths | None
    fetch_suite: Callable[[], bytes] | None = None
    """On other nodes than the driver's, this gives the suite's folder as a tar archive."""
    shared_folder: Path | None = None
    """The suite's own folder, if the other nodes see it and need no archive."""
    subfolder: str = "."
    """The folder in which commands run, relative to the archive or to a repository's copy."""
    original: str | None = None
    """The repository that the folder is a copy of, when another revision is being tried."""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The job's own secrets."""
    hidden: Hidden = Hidden()
    storage: str | None = None
    stored: tuple[str, ...] = ()
    """The archives that earlier stages left in `storage`, in order."""
    roll_back_to: Listing | None = None
    """What the job's folder held before a failed attempt, whose files must be removed first."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How an attempt ended on one node."""

    how: Literal["finished", "bounded", "stopped", "crashed", "timeout", "cancelled", "lost", "error"]
    message: str = ""
    code: str = ""
    """For a crash, a timeout or a full disk, the code of its finding."""
    observed: int | float | str | None = None
    event_bytes: int = 0
    """The size of the node's event file, all of which the monitor has judged."""
    checkpoint: str | None = None
    stored: str | None = None
    """The name of the archive that the stage left in `storage`."""
    packages: dict[str, str] = field(default_factory=dict)
    """For a `setup` that failed in a container, the image, in the form of `Prepared.packages`."""


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A node's answer once the attempt's folders, environment and `setup` are ready."""

    address: str = ""
    host: str = ""
    port: int = 0
    devices: list[str] = field(default_factory=list)
    gpu_files: int = 0
    """How many NVIDIA GPUs have a device file on the node."""
    packages: dict[str, str] = field(default_factory=dict)
    listing: Listing = field(default_factory=dict)
    clean: bool = True
    """False if an earlier attempt changed files in a way that cannot be undone."""
