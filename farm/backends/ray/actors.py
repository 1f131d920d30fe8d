"""Calls to Ray actors, with Ray's errors turned into the farm's."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from farm.backends.ray.health import require_health
from farm.backends.ray.nodes import SILENT_NODE
from farm.runner.messages import NodeInfo
from farm.util.errors import FarmError, Lost


@dataclass(frozen=True)
class RayActor:
    role: str
    """`runner` or `monitor`, for messages."""
    handle: Any

    def call(self, method: str, *arguments: Any) -> Any:
        with self._translated():
            return ray.get(getattr(self.handle, method).remote(*arguments))

    async def call_async(self, method: str, *arguments: Any) -> Any:
        require_health()
        with self._translated():
            return await getattr(self.handle, method).remote(*arguments)

    def send(self, method: str, *arguments: Any) -> None:
        getattr(self.handle, method).remote(*arguments)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, OutOfMemoryError) or "running low on memory" in str(cause):
                raise Lost(f"the node ran out of memory, and Ray killed the stage's {self.role}") from error
            if isinstance(cause, RayError) and "health check failed" in str(cause):
                raise Lost(f"its node was lost: {SILENT_NODE}") from error
            if isinstance(cause, RayError):
                raise Lost(f"its {self.role} or its node was lost") from error
            raise FarmError(f"the {self.role} failed: {type(cause).__name__}: {cause}") from error


def this_node() -> NodeInfo:
    """A runner calls this inside its actor, to learn where Ray has put it."""
    # Ray lists them in any order, and launchers give the first to the first rank.
    devices = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
    node = ray.get_runtime_context().get_node_id()
    return NodeInfo(node, ray.util.get_node_ip_address(), platform.machine(), devices)


def fetch_object(reference: Any) -> Any:
    return ray.get(reference)
