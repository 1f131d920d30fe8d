"""Temporary folders and child processes that do not outlive this process, even if it gets SIGKILL."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from farm.util import janitor


class _Janitor:
    """This process's link to its janitor, which runs only while there is something to clean up."""

    def __init__(self) -> None:
        # The garbage collector may close a folder while this thread holds the lock.
        self._lock = threading.RLock()
        self._duties: list[dict[str, object]] = []
        self._pipe: IO[bytes] | None = None

    @contextmanager
    def duty(self, **duty: object) -> Iterator[None]:
        with self._lock:
            self._duties.append(duty)
            self._send()
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._duties.remove(duty)
                self._send()

    def _send(self) -> None:
        pipe = self._pipe = self._pipe or _start_janitor()
        try:
            line = memoryview(json.dumps(self._duties).encode() + b"\n")
            while line:
                line = line[pipe.write(line) :]
        except BrokenPipeError:
            # The janitor was killed. The next change starts another.
            self._disconnect()
        if not self._duties:
            self._disconnect()

    def _disconnect(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe:
            pipe.close()

    def forget(self) -> None:
        """A forked child must not hold the pipe open, or the janitor would miss its parent's death."""
        self._lock, self._duties = threading.RLock(), []
        self._disconnect()


def _start_janitor() -> IO[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", janitor.__file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        # It must not inherit the mark for which another janitor would kill it.
        env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
        start_new_session=True,
    )
    process.wait()
    assert process.stdin
    return process.stdin


_JANITOR = _Janitor()
os.register_at_fork(after_in_child=_JANITOR.forget)


@contextmanager
def temporary_folder(prefix: str = "farm", parent: str | Path | None = None) -> Iterator[Path]:
    """A folder that only this user can enter. The janitor is told of it before it exists."""
    path = Path(parent or tempfile.gettempdir(), prefix + secrets.token_hex(6)).absolute()
    with _JANITOR.duty(folder=str(path)):
        path.mkdir(mode=0o700)
        try:
            yield path
        finally:
            janitor.remove_folder(str(path))


@contextmanager
def marked_processes(variable: str) -> Iterator[str]:
    """Yields a value for `variable`. The processes that have it in their environment are killed at the block's end."""
    value = secrets.token_hex(16)
    with _JANITOR.duty(mark=f"{variable}={value}"):
        try:
            yield value
        finally:
            janitor.kill_marked(f"{variable}={value}")


def run_if_killed(argv: list[str], env: dict[str, str]) -> AbstractContextManager[None]:
    """The command is run if this process dies inside the block."""
    return _JANITOR.duty(argv=argv, env=env)
