"""What the driver needs from a cluster. `farm.backends.ray` provides it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from farm.model.plan import Resources
from farm.runner.messages import Actor

UNNAMED_GPU = "unnamed GPU"
"""The hardware of a node whose GPUs have no type that Ray knows of, as logical ones do not."""


@dataclass(frozen=True)
class PlacementRequest:
    shape: Resources
    home: str | None = None
    """The node that holds the job's folder, which must be the stage's first node."""
    other_shapes: frozenset[Resources] = frozenset()
    """What the job's other stages need. The first node must fit them too, since the job's folder will stay there."""


class WorkerGroup(Protocol):
    """The runners of one stage, one on each of its nodes."""

    nodes: list[str]

    @property
    def runners(self) -> Sequence[Actor]: ...


class Pool(Protocol):
    @property
    def nodes(self) -> Collection[str]: ...

    async def refresh(self) -> None:
        """Brings `nodes` up to date."""

    def refusal(self, request: PlacementRequest, /) -> str | None:
        """Why the request can never be met, or None if it is worth waiting."""

    def slots(self, shape: Resources) -> int:
        """How many stages of this shape the cluster can run at once."""

    async def acquire(
        self, request: PlacementRequest, priority: tuple[float, ...], explain: Callable[[str, bool], None], /
    ) -> WorkerGroup:
        """Waits for runners, lowest `priority` first. `explain` is told why it waits, and whether that is unusual."""

    def release(self, group: Any, reusable: bool) -> None: ...

    def cpu_share(self, node: str, gpus: float) -> int:
        """The node's CPUs, in proportion to how many of its GPUs these are."""

    def hardware(self, group: Any) -> str:
        """The kind of GPU or processor that the group has, which is part of a baseline's key."""


class Cluster(Protocol):
    own_node: str
    environment: dict[str, str]
    """The user's environment variables, from before the farm changed any for Ray."""
    shares_folder: bool
    """True if every node sees the suite's own folder."""

    @property
    def monitor(self) -> Actor: ...

    @property
    def pool(self) -> Pool: ...

    def failure(self) -> str:
        """Why the cluster can run nothing more, or an empty string while it can."""

    def share(self, data: bytes) -> Callable[[], bytes]:
        """Returns a function that gives the data on any node."""

    def set_value(self, key: str, value: str) -> None:
        """Stores a value that other drivers on the cluster can read."""

    def get_value(self, key: str) -> str: ...
