"""One attempt at a stage on one node, from preparing its folders to inspecting the files that it wrote."""

import glob
import os
import pickle
import shlex
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm import channel
from farm.events import Event, Notice
from farm.readers.follower import FileFollower
from farm.runner import archives
from farm.runner.channel_reader import ChannelReader
from farm.runner.container import Container
from farm.runner.disk_watch import DiskWatch
from farm.runner.execution import EventSources, Execution
from farm.runner.interpreters import choose_interpreter, first_on_path, installed_packages, versions_in
from farm.runner.masking import Masker
from farm.runner.messages import Actor, AttemptSpec, Listing, NodeInfo, Outcome, Prepared
from farm.runner.output import Log
from farm.runner.ports import reserve_port
from farm.runner.processes import Processes
from farm.runner.sender import Sender
from farm.runner.stop_control import StopControl
from farm.runner.variables import Env, holders_of_secrets, inherited, placeholders, rank_variables, stage_variables
from farm.runner.workspace import Workspace, once
from farm.suite.template import literal, render_command, render_text
from farm.util.disks import TEMPORARY
from farm.util.errors import FarmError
from farm.util.excerpts import lines_around
from farm.util.text import show_names

if TYPE_CHECKING:
    from farm.artifacts.inspection import Inspection

# This runs in an image, which may have any Python or none. Where two folders have a package, the later line counts.
_LIST_PACKAGES = """import glob, sys
for folder in reversed(sys.path[1:]):
    for each in glob.glob(folder + "/*.dist-info"): print(each)"""


class EndedEarly(Exception):
    """Raised when `setup`, pip or a repeated run fails or is cancelled, which ends the attempt."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Attempt:
    _sender: Sender

    def __init__(self, spec: AttemptSpec, processes: Processes, node: NodeInfo) -> None:
        self.spec, self._processes = spec, processes
        self.control = StopControl(processes, spec.stage.grace)
        self.masker = Masker.of(spec)
        self.workspace = Workspace(spec, node.id)
        folders = {"job.dir": self.workspace.job_dir, "the stage's log": self.workspace.stage_folder.path}
        self.disks = DiskWatch(folders | {TEMPORARY: self.workspace.channel}, self.workspace.cwd)
        self.before: Listing = {}
        self.cleanup = ExitStack()
        self._log = Log(self.workspace.stage_folder.log(spec.node_rank))
        self.cleanup.callback(self._log.close)
        self._node = node
        self._python = Path(sys.executable)
        self._container: Container | None = None
        self._values: dict[str, str] = {}
        self._setup_notes: list[str] = []
        self._inspection: Inspection | None = None
        self._context = b""

    def prepare(self) -> Prepared:
        spec, workspace = self.spec, self.workspace
        if not workspace.fetch_files():
            return Prepared(clean=False)
        port, lock = reserve_port()
        self.cleanup.enter_context(lock)
        address = self._node.address if spec.stage.resources.nodes > 1 else "127.0.0.1"
        self._values = placeholders(spec, workspace, address, port)
        packages = self._set_up_container() if spec.job.container else self._set_up_node()
        self.before = archives.list_folder(workspace.job_dir)
        return Prepared(
            address=address,
            host=socket.gethostname(),
            port=port,
            devices=self._node.devices,
            gpu_files=len(glob.glob("/dev/nvidia[0-9]*")),
            packages=packages,
            listing=self.before,
        )

    def _set_up_node(self) -> dict[str, str]:
        """Returns the versions of the job's packages."""
        base = inherited(self.spec)
        self._python = choose_interpreter(self.spec.job, self.workspace, base.get("PATH", os.defpath), self._pip)
        self._run_setup()
        return installed_packages(self._python, base)

    def _set_up_container(self) -> dict[str, str]:
        """Returns the image's digest, and the versions of the packages in it."""
        job, workspace = self.spec.job, self.workspace
        container = Container(self.spec, workspace, self._processes, self._resolve, bool(self._node.devices))
        image = {"container image": container.fetch_image(self._pull)}
        # What these commands wrote into the image would be lost without a word. This way pip installs under HOME.
        self._container, container.read_only = container, True
        with once(workspace.marker("packages")) as needed:
            install = shlex.join(["python", "-m", "pip", "install", "--no-input", *job.packages])
            if needed and job.packages and not self._pip(install):
                raise FarmError(f"{' '.join(job.packages)} could not be installed in {job.container}; see the log")
        try:
            self._run_setup()
        except EndedEarly as ended:
            raise EndedEarly(replace(ended.outcome, packages=image)) from None
        with once(saved := workspace.marker("versions")) as needed:
            if needed:
                listing = workspace.channel / "versions"
                listing.touch()
                self._pip(f"python -c {shlex.quote(_LIST_PACKAGES)} >{listing} 2>/dev/null")
                saved.write_bytes(listing.read_bytes())
        container.read_only = False
        folders = map(Path, saved.read_text(errors="replace").splitlines())
        return versions_in(folders) | image

    def _pull(self, script: str) -> str:
        """Returns what went wrong, or an empty string."""
        outcome = self._execute("the pull", script, inherited(self.spec), [{}], None)
        if outcome.how in ("cancelled", "lost", "error"):
            raise EndedEarly(outcome)
        said = lines_around(self.workspace.stage_folder.log(self.spec.node_rank), None)
        return outcome.message and "\n".join([outcome.message, *(said if outcome.how == "crashed" else ())])

    def _pip(self, script: str) -> bool:
        env = self._render("")[1] if self._container else inherited(self.spec)
        env.pop(channel.FOLDER_VARIABLE, None)
        outcome = self._execute("pip", script, env, [{}], None)
        if outcome.how in ("cancelled", "timeout", "lost", "error"):
            raise EndedEarly(outcome)
        return outcome.how == "finished"

    def _run_setup(self) -> None:
        if setup := self.spec.job.setup:
            with once(self.workspace.marker("setup")) as needed:
                script, env = self._render(setup)
                del env[channel.FOLDER_VARIABLE]
                if needed and (outcome := self._execute("`setup`", script, env, [{}], None)).how != "finished":
                    raise EndedEarly(outcome)

    def _render(self, command: str) -> tuple[str, Env]:
        script, variables = render_command(command, self._values)
        path = [] if self._container else first_on_path(self._python, self.workspace)
        return script, stage_variables(self.spec, self.workspace, self._values, self._node.devices, path) | variables

    def _execute(self, name: str, script: str, env: Env, ranks: list[Env], sources: EventSources | None) -> Outcome:
        execution = Execution(self.spec, self._processes, self.control, self._log, sources, self.disks, self._container)
        outcome = execution.run(name, script, env, self.workspace.cwd, ranks)
        if name == "`setup`":
            self._setup_notes = execution.notes
        return outcome

    def _resolve(self, path: str) -> Path:
        if self.spec.job.container and path.startswith("~/"):
            path = self.spec.stage.env.get("HOME", literal(str(self.workspace.home))) + path[1:]
        return self.workspace.cwd / os.path.expanduser(render_text(path, self._values))

    def _glob(self, pattern: str) -> str:
        """Makes a pattern absolute. Folder names and placeholders are escaped, so that they are not wildcards."""
        if not glob.has_magic(pattern):
            return glob.escape(str(self._resolve(pattern)))
        filled = render_text(pattern, {name: glob.escape(value) for name, value in self._values.items()})
        return os.path.join(glob.escape(str(self.workspace.cwd)), filled)

    def run(self, address: str, port: int, monitor: Actor, context: bytes, peers: Sequence[Actor]) -> Outcome:
        spec, info = self.spec, self.spec.stage.info
        self._values = placeholders(spec, self.workspace, address, port)
        self.before = archives.list_folder(self.workspace.job_dir)
        events = self.workspace.stage_folder.events(spec.node_rank)
        self._sender = Sender(events, monitor, spec, context, self.control.request)
        self.cleanup.callback(self._sender.close)
        reader = ChannelReader(self.workspace.channel, info.series.get("step"))
        self.cleanup.callback(reader.close)
        files = None
        if spec.stage.metrics and not spec.node_rank:
            # The import is late because it loads the checks, which most runners never need.
            from farm.judging.replay import named_metrics

            globs = [self._glob(pattern) for pattern in spec.stage.metrics]
            named = named_metrics(pickle.loads(context))
            files = FileFollower(globs, step_name=info.series.get("step"), from_step=info.from_step, named=named)
        self._context = context
        if not spec.node_rank and (info.checkpoint or info.outputs):
            self._begin_inspection()
        if withheld := holders_of_secrets(self.spec):
            message = f"the job did not get {show_names(withheld)}, where there is a secret that it does not list"
            self._put([Notice(time=0.0, message=message)])
        if self._setup_notes:
            self._put([Notice(time=0.0, message=note) for note in self._setup_notes])
        sources = EventSources(reader, files, self._put, self._sender.start, peers)
        script, env = self._render(spec.stage.run)
        self._watch_other_disks(env)
        outcome = self._execute("the command", script, env, rank_variables(spec), sources)
        if reader.lost_an_event():
            self.disks.note_lost_report()
        # A script may swallow a failed write, so nothing that it left or failed to leave is evidence.
        if outcome.how in ("finished", "bounded", "stopped", "timeout") and self.disks.check():
            outcome = Outcome(how="error", code="disk-full", message=self.disks.was_full)
        size = self._sender.drain()
        if outcome.how == "timeout" and self.control.bound_came_late:
            late = "the driver's machine was paused or out of reach, so `exit_after` did not end the stage in time"
            outcome = Outcome(how="lost", message=late)
        outcome = replace(outcome, event_bytes=size)
        if (error := self.workspace.channel / channel.ISOLATION_ERROR_FILE).exists():
            raise FarmError(error.read_text(errors="replace").splitlines()[0])
        return outcome

    def _begin_inspection(self) -> None:
        # The import is late because numpy would slow down every runner's start.
        from farm.artifacts.inspection import Inspection

        ranks = (self.spec.stage.processes or 1) * self.spec.stage.resources.nodes
        self._inspection = Inspection(pickle.loads(self._context), self._resolve, self._glob, ranks)

    def _watch_other_disks(self, env: Env) -> None:
        stage, info = self.spec.stage, self.spec.stage.info
        checkpoint = info.checkpoint if info.kind != "infer" else None
        written = [self._resolve(each) for each in (checkpoint, *info.outputs, *stage.metrics) if each]
        self.disks.folders |= {str(path): path for path in written}
        if env.get("TMPDIR"):
            self.disks.folders["$TMPDIR"] = self.workspace.cwd / env["TMPDIR"]

    def _put(self, events: list[Event]) -> None:
        self.masker.events(events)
        self._sender.put(events)

    def conclude(self) -> Outcome:
        """Inspects and stores the stage's files. Called on the first node, once the command has succeeded on all."""
        stored, checkpoint = None, self.spec.stage.info.checkpoint
        checkpoint = checkpoint and str(self._resolve(checkpoint))
        # The probe may have seen checkpoints that the suite does not name.
        if not self._inspection and (self.workspace.channel / channel.SAVES_FILE).exists():
            self._begin_inspection()
        if self._inspection and "stop" not in self.control.requests:
            from farm.artifacts.snapshots import JobReader

            self._put(self._inspection.inspect(self._repeat, JobReader(self.workspace.channel, self._run_reader)))
            checkpoint = checkpoint and str(self._inspection.checkpoint)
        size = self._sender.drain()
        if self.spec.storage and "stop" not in self.control.requests:
            stored = self.workspace.store(archives.changed_since(self.workspace.job_dir, self.before))
        return Outcome(how="finished", event_bytes=size, stored=stored, checkpoint=checkpoint)

    def _run_reader(self, script: str) -> str:
        """Runs a script where the stage ran. Returns what went wrong, or an empty string."""
        env = self._render("")[1]
        del env[channel.FOLDER_VARIABLE]
        outcome = self._execute("the checkpoint's reader", script, env, [{}], None)
        if outcome.how in ("cancelled", "lost", "error"):
            raise EndedEarly(outcome)
        return outcome.message

    def _repeat(self) -> str:
        """Runs the command again. Returns what went wrong, or an empty string."""
        if self.spec.stage.resources.nodes > 1:
            return "`repeat` works on one node only"
        script, env = self._render(self.spec.stage.run)
        del env[channel.FOLDER_VARIABLE]
        outcome = self._execute("the second run", script, env, rank_variables(self.spec), None)
        if outcome.how in ("cancelled", "lost", "error"):
            raise EndedEarly(outcome)
        if self.disks.check():
            raise EndedEarly(Outcome(how="error", code="disk-full", message=self.disks.was_full))
        return outcome.message

    def close(self, passed: bool) -> None:
        self.workspace.close(passed)
        self.cleanup.close()
