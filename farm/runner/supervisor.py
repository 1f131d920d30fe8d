"""The parent of a stage's commands. A script of its own: standard library only, run with `python -I -S`.

Ray leaves alive the descendants of a dead actor that have sessions of their own, and kills the actor's
children before they can clean up. So this process forks out of reach, adopts every orphan below it,
and kills them all when its socket to the runner closes.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Any

MAX_MESSAGE = 1 << 20
_SET_CHILD_SUBREAPER = 36


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit():
            try:
                descriptor = os.open(f"/proc/{name}/stat", os.O_RDONLY)
                try:
                    parent = os.read(descriptor, 256).rpartition(b")")[2].split(None, 2)[1]
                finally:
                    os.close(descriptor)
            except (OSError, IndexError):
                continue
            children.setdefault(int(parent), []).append(int(name))
    found = list(children.get(root, ()))
    for pid in found:
        found += children.pop(pid, ())
    return found


def send_signal(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


class Supervisor:
    def __init__(self, link: socket.socket) -> None:
        self._link: socket.socket | None = link
        self._commands: set[int] = set()
        self._busy = False
        self._kill_at: float | None = None
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        self._say(supervisor=os.getpid())
        while self._link is not None or self._busy:
            wait = None if self._kill_at is None else max(self._kill_at - time.monotonic(), 0)
            watched: list[Any] = [self._woken, self._link] if self._link else [self._woken]
            ready = select.select(watched, [], [], wait)[0]
            if self._woken in ready:
                os.read(self._woken, 4096)
            if self._link in ready:
                self._obey()
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                send_signal(descendants(os.getpid()), signal.SIGKILL)
                # Again and again, since a process may fork while it is being listed.
                self._kill_at = time.monotonic() + 0.02
            self._reap()

    def _obey(self) -> None:
        assert self._link is not None
        try:
            data, descriptors, _, _ = socket.recv_fds(self._link, MAX_MESSAGE, 1)
        except OSError:
            data, descriptors = b"", []
        if not data:
            self._link, self._kill_at = None, 0.0
            return
        order = json.loads(data)
        if "argv" in order:
            self._spawn(order, descriptors[0])
        elif self._busy:
            deadline = time.monotonic() + order["grace"]
            if self._kill_at is None:
                everyone = descendants(os.getpid())
                send_signal(everyone, signal.SIGTERM)
                send_signal(everyone, signal.SIGCONT)
            self._kill_at = min(deadline, self._kill_at or deadline)

    def _spawn(self, order: dict[str, Any], output: int) -> None:
        os.set_inheritable(output, False)
        try:
            os.chdir(order["cwd"])
            pid = os.posix_spawn(
                order["argv"][0],
                order["argv"],
                order["env"],
                file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)],
                setsid=True,
                setsigmask=(),
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except (OSError, ValueError) as error:
            self._say(refused=str(error))
        else:
            self._commands.add(pid)
            self._busy = True
            self._say(started=pid)
        finally:
            os.close(output)
            os.chdir("/")

    def _reap(self) -> None:
        while self._busy:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._busy, self._kill_at = False, None
                self._say(empty=True)
                return
            if not pid:
                return
            if pid in self._commands:
                self._commands.remove(pid)
                self._say(exited=pid, code=os.waitstatus_to_exitcode(status))

    def _say(self, **message: Any) -> None:
        try:
            if self._link is not None:
                self._link.send(json.dumps(message).encode())
        except OSError:
            self._link, self._kill_at = None, 0.0


if __name__ == "__main__" and os.fork() == 0:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    runner = socket.socket(fileno=int(sys.argv[1]))
    runner.set_inheritable(False)
    Supervisor(runner).serve()
