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
from contextlib import suppress
from typing import Any

import psutil

MAX_MESSAGE = 1 << 20
_SET_CHILD_SUBREAPER = 36


def descendants(pid: int) -> list[int]:
    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


class Supervisor:
    def __init__(self, connection: socket.socket) -> None:
        self._connection: socket.socket | None = connection
        self._commands: set[int] = set()
        self._busy = False
        self._kill_at: float | None = None
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        self._send(supervisor=os.getpid())
        while self._connection is not None or self._busy:
            wait = None if self._kill_at is None else max(self._kill_at - time.monotonic(), 0)
            watched: list[Any] = [self._wakeup, self._connection] if self._connection else [self._wakeup]
            ready = select.select(watched, [], [], wait)[0]
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if self._connection in ready:
                self._receive()
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                for pid in descendants(os.getpid()):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                # This is repeated, since a process may fork while the list is being read.
                self._kill_at = time.monotonic() + 0.02
            self._reap()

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
            self._kill_at = min(deadline, self._kill_at or deadline)

    def _terminate(self) -> None:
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
            self._busy = True
            self._send(started=pid)
        finally:
            os.close(output)
            os.chdir("/")

    def _reap(self) -> None:
        while self._busy:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._busy, self._kill_at = False, None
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
