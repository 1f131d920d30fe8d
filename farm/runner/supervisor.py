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
from collections.abc import Iterable
from typing import Any

MAX_MESSAGE = 1 << 20
_SET_CHILD_SUBREAPER = 36


class Family:
    """A process's descendants. A stranger never becomes one, so each is looked at only once."""

    def __init__(self, root: int) -> None:
        self._root = root
        # The inode tells a process from an earlier one with the same id.
        self._strangers: set[tuple[str, int]] = set()

    def members(self) -> dict[int, int]:
        """Each one's process group, by its id."""
        listed = {(entry.name, entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
        self._strangers &= listed
        known = {int(name) for name, _ in self._strangers} | {0}
        children: dict[int, list[tuple[int, int]]] = {}
        for name, _ in listed - self._strangers:
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                    _, parent, group, _ = file.read(256).rpartition(b")")[2].split(None, 3)
            except (OSError, ValueError):
                continue
            children.setdefault(int(parent), []).append((int(name), int(group)))
        found = _below([self._root], children)
        # One whose parent died while the list was read is neither yet.
        strange = _below(list(known), children)
        self._strangers |= {entry for entry in listed if int(entry[0]) in strange}
        return found


def _below(parents: list[int], children: dict[int, list[tuple[int, int]]]) -> dict[int, int]:
    found: dict[int, int] = {}
    for parent in parents:
        own = dict(children.pop(parent, ()))
        found |= own
        parents += own
    return found


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


class Supervisor:
    def __init__(self, link: socket.socket) -> None:
        self._link: socket.socket | None = link
        self._commands: set[int] = set()
        self._family = Family(os.getpid())
        self._busy = False
        self._kill_at: float | None = None
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        self._say(supervisor=os.getpid())
        self._family.members()
        while self._link is not None or self._busy:
            wait = None if self._kill_at is None else max(self._kill_at - time.monotonic(), 0)
            watched: list[Any] = [self._woken, self._link] if self._link else [self._woken]
            ready = select.select(watched, [], [], wait)[0]
            if self._woken in ready:
                os.read(self._woken, 4096)
            if self._link in ready:
                self._obey()
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                send_signal(self._family.members(), signal.SIGKILL)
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
                self._terminate()
            self._kill_at = min(deadline, self._kill_at or deadline)

    def _terminate(self) -> None:
        # The commands' own groups go first, since that needs no search.
        send_signal([-pid for pid in self._commands], signal.SIGTERM)
        everyone = self._family.members()
        send_signal([pid for pid, group in everyone.items() if group not in self._commands], signal.SIGTERM)
        send_signal(everyone, signal.SIGCONT)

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
