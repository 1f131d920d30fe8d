"""Starts and stops a runner's commands, by sending messages to its supervisor process."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from farm.runner import supervisor
from farm.util.cleanup import marked_processes
from farm.util.environment import RAY_MARK_VARIABLE
from farm.util.errors import FarmError, Lost
from farm.util.janitor import kill_marked

MARK_VARIABLE = "FARM_SUPERVISOR"


class Processes:
    """Everything that one runner has started. `stop` may be called from any thread."""

    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.run(
                [sys.executable, supervisor.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                cwd="/",
                # The supervisor must outlive an embedded Ray, to end the job's processes.
                env={name: value for name, value in os.environ.items() if name != RAY_MARK_VARIABLE},
                check=True,
            )
        pid: int = json.loads(self.connection.recv(4096))["supervisor"]
        self._supervisor = pid
        # The janitor ends the commands before it removes their folders, even if the supervisor is killed as well.
        self._lifetime = ExitStack()
        self._mark = self._lifetime.enter_context(marked_processes(MARK_VARIABLE))
        self.mark = f"{MARK_VARIABLE}={self._mark}"
        self._contained = False
        self._bash = shutil.which("bash") or "/bin/bash"
        self._started: list[int] = []
        self.exits: dict[int, int] = {}
        """The exit status of each command that has ended, by its index, in the order in which they ended."""
        self.empty = True

    def reset(self) -> None:
        self._started, self.exits = [], {}

    @property
    def all_exited(self) -> bool:
        return len(self.exits) == len(self._started)

    def start(self, script: str, env: dict[str, str], cwd: Path) -> int:
        """Starts a script, and returns the pipe that carries its stdout and stderr."""
        return self.start_bash(["-o", "pipefail", "-c", script], env | {MARK_VARIABLE: self._mark}, cwd, os.pipe())

    def start_bash(
        self, arguments: list[str], env: dict[str, str], cwd: Path, pipe: tuple[int, int], contained: bool = False
    ) -> int:
        """With `contained`, bash starts an engine, and the command's own processes are those that have `mark`."""
        (output, theirs), self._contained = pipe, contained
        request = {"argv": [self._bash, *arguments], "env": env, "cwd": str(cwd)}
        message = json.dumps(request | {"container_mark": self.mark if contained else None}).encode()
        try:
            socket.send_fds(self.connection, [message], [theirs])
            count = len(self._started)
            while len(self._started) == count:
                self.receive()
        except BaseException:
            os.close(output)
            raise
        finally:
            os.close(theirs)
        os.set_blocking(output, False)
        return output

    def receive(self) -> None:
        """Waits for one message from the supervisor."""
        data = b""
        with suppress(ConnectionError):
            data = self.connection.recv(4096)
        if not data:
            self._kill_orphans()
            raise Lost("the stage's supervisor process was killed")
        message = json.loads(data)
        if "refused" in message:
            raise FarmError(f"the command could not be started: {message['refused']}")
        if "started" in message:
            self._started.append(message["started"])
        elif "exited" in message:
            self.exits[self._started.index(message["exited"])] = message["code"]
        self.empty = "empty" in message

    def stop(self, grace: float) -> None:
        with suppress(OSError):
            self.connection.send(json.dumps({"grace": grace}).encode())

    def clear(self) -> None:
        """Kills every process, and waits until they are gone."""
        self.stop(0)
        while not self.empty:
            self.receive()

    def pids(self) -> list[int]:
        if self._contained:
            return sorted(supervisor.in_containers(self.mark)[1])
        return supervisor.descendants(self._supervisor)

    def _kill_orphans(self) -> None:
        self.empty = True
        kill_marked(self.mark)
