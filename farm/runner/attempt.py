"""One attempt at a stage on one node, from its folders to the files that it leaves."""

from __future__ import annotations

import glob
import os
import pickle
import socket
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from farm import channel
from farm.events import Event
from farm.readers.follower import FileFollower
from farm.runner import archives
from farm.runner.execution import Control, Execution, Sources
from farm.runner.inbox import Inbox
from farm.runner.interpreters import choose_interpreter, first_on_path, installed_packages
from farm.runner.masking import Masker
from farm.runner.messages import AttemptSpec, Listing, Outcome, Prepared
from farm.runner.output import Log
from farm.runner.ports import reserve_port
from farm.runner.processes import Processes
from farm.runner.sender import Sender
from farm.runner.variables import inherited, placeholders, rank_variables, stage_variables
from farm.runner.workspace import Workspace, once
from farm.suite.template import render_command, render_text
from farm.util.errors import FarmError

if TYPE_CHECKING:
    from farm.artifacts.inspection import Inspection


class Ended(Exception):
    """A side command, such as `setup`, ended the attempt."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Attempt:
    def __init__(self, order: AttemptSpec, processes: Processes, node: str) -> None:
        self.order, self._processes = order, processes
        self.control = Control(processes, order.stage.grace)
        self.masker = Masker(order.secrets.values())
        self.workspace = Workspace(order, node)
        self.before: Listing = {}
        self._held = ExitStack()
        self._log = Log(self.workspace.records.log(order.node_rank))
        self._held.callback(self._log.close)
        self._devices = [str(each) for each in ray.get_gpu_ids()]
        self._python = Path(sys.executable)
        self._values: dict[str, str] = {}
        self._sender: Sender | None = None
        self._inspection: Inspection | None = None

    def prepare(self) -> Prepared:
        order, workspace = self.order, self.workspace
        if not workspace.receive():
            return Prepared(clean=False)
        port, claim = reserve_port()
        self._held.enter_context(claim)
        address = ray.util.get_node_ip_address() if order.stage.resources.nodes > 1 else "127.0.0.1"
        self._values = placeholders(order, workspace, address, port)
        self._set_up()
        self.before = archives.list_folder(workspace.job_dir)
        return Prepared(
            address=address,
            host=socket.gethostname(),
            port=port,
            devices=self._devices,
            packages=installed_packages(self._python),
            listing=self.before,
        )

    def _set_up(self) -> None:
        job, base = self.order.job, inherited(self.order)

        def build(script: str) -> bool:
            outcome = self._execute(script, base, None, [{}])
            if outcome.how in ("cancelled", "timeout"):
                raise Ended(outcome)
            return outcome.how == "finished"

        self._python = choose_interpreter(job, self.workspace, base.get("PATH", os.defpath), build)
        if job.setup:
            with once(self.workspace.marker("setup")) as needed:
                script, env = self._render(job.setup)
                del env[channel.FOLDER_VARIABLE]
                if needed and (outcome := self._execute(script, env, None, [{}])).how != "finished":
                    raise Ended(outcome)

    def _render(self, command: str) -> tuple[str, dict[str, str]]:
        script, variables = render_command(command, self._values)
        path = first_on_path(self._python, self.workspace)
        return script, stage_variables(self.order, self.workspace, self._values, self._devices, path) | variables

    def _execute(
        self, script: str, env: dict[str, str], sources: Sources | None, ranks: list[dict[str, str]]
    ) -> Outcome:
        execution = Execution(self.order, self._processes, self.control, self._log, sources)
        return execution.run(script, env, self.workspace.cwd, ranks)

    def _resolve(self, path: str) -> Path:
        return self.workspace.cwd / os.path.expanduser(render_text(path, self._values))

    def _glob(self, pattern: str) -> str:
        """Only what the user wrote may act as a wildcard."""
        if not glob.has_magic(pattern):
            return glob.escape(str(self._resolve(pattern)))
        filled = render_text(pattern, {name: glob.escape(value) for name, value in self._values.items()})
        return os.path.join(glob.escape(str(self.workspace.cwd)), filled)

    def run(self, address: str, port: int, monitor: Any, context: bytes) -> Outcome:
        order, info = self.order, self.order.stage.info
        self._values = placeholders(order, self.workspace, address, port)
        self.before = archives.list_folder(self.workspace.job_dir)
        events = self.workspace.records.events(order.node_rank)
        self._sender = Sender(events, monitor, order, context, self.control.obey)
        self._held.callback(self._sender.close)
        inbox = Inbox(self.workspace.channel, info.series.get("step"))
        self._held.callback(inbox.close)
        files = None
        if order.stage.metrics and not order.node_rank:
            globs = [self._glob(pattern) for pattern in order.stage.metrics]
            files = FileFollower(globs, step_name=info.series.get("step"), from_step=info.from_step)
        if not order.node_rank and (info.checkpoint or info.outputs):
            # Imported only now: numpy would slow every runner's start.
            from farm.artifacts.inspection import Inspection

            ranks = (order.stage.processes or 1) * order.stage.resources.nodes
            self._inspection = Inspection(pickle.loads(context), self._resolve, self._glob, ranks)
        sources = Sources(inbox, files, self._put, self._sender.start)
        outcome = self._execute(*self._render(order.stage.run), sources, rank_variables(order))
        outcome = replace(outcome, event_bytes=self._sender.drain())
        if inbox.has(channel.REFUSAL):
            raise FarmError((self.workspace.channel / channel.REFUSAL).read_text(errors="replace").splitlines()[0])
        return outcome

    def _put(self, events: list[Event]) -> None:
        assert self._sender is not None
        self.masker.events(events)
        self._sender.put(events)

    def conclude(self) -> Outcome:
        """On the first node, after the command has ended well everywhere."""
        assert self._sender is not None
        stored, checkpoint = None, self.order.stage.info.checkpoint
        if self._inspection and "stop" not in self.control.orders:
            self._put(self._inspection.inspect(self._repeat))
        size = self._sender.drain()
        if self.order.storage and "stop" not in self.control.orders:
            stored = self.workspace.store(archives.changed_since(self.workspace.job_dir, self.before))
        checkpoint = checkpoint and str(self._resolve(checkpoint))
        return Outcome(how="finished", event_bytes=size, stored=stored, checkpoint=checkpoint)

    def _repeat(self) -> str:
        """Runs the command again, and says what went wrong."""
        if self.order.stage.resources.nodes > 1:
            return "`repeat` works on one node only"
        script, env = self._render(self.order.stage.run)
        del env[channel.FOLDER_VARIABLE]
        outcome = self._execute(script, env, None, rank_variables(self.order))
        if outcome.how == "cancelled":
            raise Ended(outcome)
        return outcome.message.replace("`setup`", "the second run")

    def remove_later(self, path: Path) -> None:
        self._held.callback(path.unlink, missing_ok=True)

    def close(self, passed: bool) -> None:
        self.workspace.close(passed)
        self._held.close()
