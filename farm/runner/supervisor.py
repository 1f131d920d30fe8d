"""The parent of a stage's commands. It runs as a script, and imports nothing else of the farm.

Ray leaves alive the descendants of a dead actor that have sessions of their own, and kills the actor's
children before they can clean up. So this process forks out of reach, adopts every orphan below it,
and kills them all when its socket to the runner closes.
"""

import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

MAX_MESSAGE = 1 << 20
CONTAINER_SCRIPT = os.path.join(os.path.dirname(__file__), "container.sh")
_SET_CHILD_SUBREAPER = 36
_CONTAINER_POLL_SECONDS = 0.05
# An engine has this long to remove a container whose processes have been killed.
_ENGINE_SECONDS = 30


def descendants(pid: int) -> list[int]:
    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


def in_containers(mark: str) -> tuple[set[int], set[int]]:
    """The first process of each container that has this NAME=VALUE, and the others. Docker's are not descendants."""
    first, others = set(), set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error), open(f"/proc/{pid}/environ", "rb") as environment:
            if mark.encode() in environment.read().split(b"\0"):
                others.add(pid)
                if CONTAINER_SCRIPT in psutil.Process(pid).cmdline()[:2]:
                    first.add(pid)
                    others.update(descendants(pid))
    return first, others - first


def _kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class Supervisor:
    def __init__(self, connection: socket.socket) -> None:
        self._connection: socket.socket | None = connection
        self._commands: set[int] = set()
        self._busy = False
        self._kill_at: float | None = None
        self._container_mark: str | None = None
        self._killing_since: float | None = None
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        self._send(supervisor=os.getpid())
        while self._connection is not None or self._busy:
            wait = None if self._kill_at is None else max(self._kill_at - time.monotonic(), 0)
            if self._container_mark and not self._commands:
                wait = min(_CONTAINER_POLL_SECONDS, wait or _CONTAINER_POLL_SECONDS)
            watched: list[Any] = [self._wakeup, self._connection] if self._connection else [self._wakeup]
            ready = select.select(watched, [], [], wait)[0]
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if self._connection in ready:
                self._receive()
            if self._container_mark and not self._commands:
                # A container ends once nothing that its command started is left.
                first, others = in_containers(self._container_mark)
                _kill(() if others else first)
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                _kill(self._to_kill())
                # This is repeated, since a process may fork while the list is being read.
                self._kill_at = time.monotonic() + 0.02
            self._reap()

    def _to_kill(self) -> list[int]:
        """An engine is spared for a while, since it would leave its container behind."""
        if not self._container_mark:
            return descendants(os.getpid())
        self._killing_since = self._killing_since or time.monotonic()
        first, others = in_containers(self._container_mark)
        is_overdue = time.monotonic() > self._killing_since + _ENGINE_SECONDS
        return [*others, *first, *(descendants(os.getpid()) if is_overdue else ())]

    def _receive(self) -> None:
        assert self._connection is not None
        try:
            data, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE, 1)
        except OSError:
            data, descriptors = b"", []
        if not data:
            self._connection, self._kill_at = None, 0.0
            return
        request = json.loads(data)
        if "argv" in request:
            self._spawn(request, descriptors[0])
        elif self._busy:
            deadline = time.monotonic() + request["grace"]
            if self._kill_at is None:
                self._terminate()
            self._kill_at = deadline if self._kill_at is None else min(deadline, self._kill_at)

    def _terminate(self) -> None:
        if self._container_mark:
            # An engine would pass the signal on, and many trainers take a second one as an order not to save.
            others = in_containers(self._container_mark)[1]
            for pid in others:
                with suppress(OSError):
                    os.kill(pid, signal.SIGTERM)
                    os.kill(pid, signal.SIGCONT)
            # A command that has yet to start would miss the signal, and has nothing to save.
            self._kill_at = None if others else 0.0
            return
        # The commands' process groups are signalled first, since that needs no search.
        for pid in self._commands:
            with suppress(OSError):
                os.killpg(pid, signal.SIGTERM)
        for pid in descendants(os.getpid()):
            with suppress(OSError):
                if os.getpgid(pid) not in self._commands:
                    os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)

    def _spawn(self, request: dict[str, Any], output: int) -> None:
        os.set_inheritable(output, False)
        try:
            os.chdir(request["cwd"])
            pid = os.posix_spawn(
                request["argv"][0],
                request["argv"],
                request["env"],
                file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)],
                setsid=True,
                setsigmask=(),
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except (OSError, ValueError) as error:
            self._send(refused=str(error))
        else:
            self._commands.add(pid)
            self._busy, self._container_mark = True, request["container_mark"]
            self._send(started=pid)
        finally:
            os.close(output)
            os.chdir("/")

    def _reap(self) -> None:
        while self._busy:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._busy, self._kill_at, self._container_mark, self._killing_since = False, None, None, None
                self._send(empty=True)
                return
            if not pid:
                return
            if pid in self._commands:
                self._commands.remove(pid)
                self._send(exited=pid, code=os.waitstatus_to_exitcode(status))

    def _send(self, **message: Any) -> None:
        try:
            if self._connection is not None:
                self._connection.send(json.dumps(message).encode())
        except OSError:
            self._connection, self._kill_at = None, 0.0


if __name__ == "__main__" and os.fork() == 0:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    runner = socket.socket(fileno=int(sys.argv[1]))
    runner.set_inheritable(False)
    Supervisor(runner).serve()
