"""Notices the death of the two processes that the driver cannot do without: its own node's raylet, and the GCS.

Left to itself, Ray would hang in any call to a dead GCS. It would also end the driver at the next use of a dead raylet,
with status 1, which reads as a regression.
"""

import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray

from farm.backends.ray.embedded import full_ray_disk
from farm.util.errors import FarmError

T = TypeVar("T")
_POLL_SECONDS = 0.5


class RayDied(FarmError):
    """Ray can run nothing more for this driver."""


class HealthWatch:
    current: "HealthWatch | None" = None
    """A process has one Ray connection. In a runner, nothing watches it."""

    def __init__(self, restart_seconds: float) -> None:
        """`restart_seconds` is how long the GCS may be down, since a cluster may start it again."""
        host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
        self._gcs, self._restart_seconds = (host.strip("[]"), int(port)), restart_seconds
        self._failure = ""
        self._closed = threading.Event()
        # Nothing is ever sent on this connection, so it becomes readable only when the raylet dies.
        self._raylet = socket.socket(socket.AF_UNIX)
        node: Any = ray._private.worker.global_worker.node
        self._raylet.connect_ex(node.raylet_socket_name)
        self._folder = Path(node.raylet_socket_name).parent
        threading.Thread(target=self._watch_gcs, daemon=True).start()
        HealthWatch.current = self

    def close(self) -> None:
        HealthWatch.current = None
        self._closed.set()
        self._raylet.close()

    def failure(self) -> str:
        """Says what has died, or returns an empty string."""
        if not (self._failure or self._closed.is_set()):
            poll = select.poll()
            poll.register(self._raylet, select.POLLIN)
            if poll.poll(0):
                gcs = ", and its GCS is down too" if self._gcs_refuses() else ""
                causes = "it was killed, or was paused or cut off from the head for longer than Ray allows"
                causes = full_ray_disk(self._folder) or causes
                self._failure = f"Ray's raylet on the driver's node has died{gcs} ({causes})"
        return self._failure

    def _gcs_refuses(self) -> bool:
        """A GCS that is only paused or out of reach does not refuse connections."""
        try:
            socket.create_connection(self._gcs, timeout=2).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _watch_gcs(self) -> None:
        last_up = time.monotonic()
        while not self._closed.wait(2 * _POLL_SECONDS):
            if not self._gcs_refuses():
                last_up = time.monotonic()
            elif time.monotonic() - last_up > self._restart_seconds:
                self._failure = self._failure or "Ray's GCS, the control process on its head node, has died"


def require_health() -> None:
    if (watch := HealthWatch.current) and (failure := watch.failure()):
        raise RayDied(failure)


def ask_ray(call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Makes a call that waits for the GCS or the raylet. If one of them dies, the call is left behind in its thread."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(call(*arguments, **options))
        except BaseException as error:
            answer.set_exception(error)

    # The watch may be closed while a call in another thread still waits.
    watch = HealthWatch.current
    require_health()
    threading.Thread(target=work, daemon=True).start()
    while not wait([answer], _POLL_SECONDS).done:
        if watch and (failure := watch.failure()):
            raise RayDied(failure)
    return answer.result()


def tell_ray(call: Callable[..., object], *arguments: Any) -> None:
    """Like `ask_ray`, for removing what a dead Ray would not keep anyway."""
    with suppress(RayDied):
        ask_ray(call, *arguments)
