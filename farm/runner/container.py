"""Runs a job's commands in its `container`, each in a new one.

The supervisor starts a small script that starts the engine and then stands in for the command: it exits when the
command does, with the same status. container.sh is the other end.
"""

import json
import os
import re
import secrets
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from farm.runner.engines import ContainerSpec, Image, choose_engine, last_line
from farm.runner.messages import AttemptSpec, Outcome
from farm.runner.mounts import is_within, mounts_for, shared_folders
from farm.runner.processes import Processes
from farm.runner.supervisor import CONTAINER_SCRIPT
from farm.runner.variables import BOOT_FOLDER, Env, inherited
from farm.runner.workspace import Workspace, once
from farm.util.cleanup import run_if_killed
from farm.util.errors import FarmError

OPTIONS_VARIABLE = "FARM_CONTAINER_OPTIONS"
_STAND_IN = """
cd "$0" && exec 3<>status || exit
{ "$@" >engine.log 2>&1 3>&-; echo gone >&3; } 2>/dev/null &
read -r status <&3
[[ $status == gone ]] && : >gone && exit 1
exit "$status"
"""
# These describe the node's own programs and libraries, which the image does not have.
_OF_THE_NODE = re.compile(
    r"PATH|TMPDIR|LANG(UAGE)?|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|(LC_|LD_|BASH_|NVIDIA_|VIRTUAL_ENV|_?CONDA).*"
)


class Container:
    def __init__(
        self, spec: AttemptSpec, workspace: Workspace, processes: Processes, resolve: Callable[[str], Path], gpus: bool
    ) -> None:
        assert spec.job.container
        self._spec, self._workspace, self._processes, self._name = spec, workspace, processes, spec.job.container
        self._inherited = inherited(spec)
        settings = spec.local.environment if spec.local else os.environ
        self.engine = choose_engine(self._name, self._inherited, settings, workspace.cwd, workspace.scratch / "images")
        try:
            self._options = shlex.split(settings.get(OPTIONS_VARIABLE, ""))
        except ValueError as error:
            raise FarmError(f"{OPTIONS_VARIABLE} cannot be read: {error}") from None
        # Logical GPUs have no driver, and an engine refuses to start a container with GPUs that it cannot find.
        has_driver = os.path.exists("/proc/driver/nvidia") or shutil.which("nvidia-smi", path=settings.get("PATH"))
        self._gpus = gpus and bool(has_driver)
        workspace.home.mkdir(exist_ok=True)
        workspace.tmp.mkdir(exist_ok=True)
        self._shared = shared_folders(spec, workspace, resolve)
        self._image = Image("", "")
        self._folders: list[Path] = []
        self._removals = ExitStack()
        self.read_only = False

    def fetch_image(self, pull: Callable[[str], str]) -> str:
        """Returns the image with its digest. `pull` runs a script on the node, and returns its error if it fails.

        The tag is looked up once in a run, so all its stages on this node get the same image.
        """
        with once(saved := self._workspace.run_marker(f"image {self._name}")) as needed:
            if needed:
                image, problem = self.engine.find(self._name), ""
                if not image and not (problem := pull(" && ".join(map(shlex.join, self.engine.pull(self._name))))):
                    image = self.engine.find(self._name)
                if not image:
                    raise FarmError(f"{self.engine.name} could not pull the image {self._name}: {last_line(problem)}")
                saved.write_text(json.dumps(image))
        self._image = Image(*json.loads(saved.read_text()))
        return f"{self._name.partition('@')[0]}@{self._image.digest}"

    @contextmanager
    def running(self) -> Iterator[None]:
        """The containers that are started in the block are gone after it."""
        self._folders = []
        with self._removals:
            yield

    def start(self, script: str, env: Env, cwd: Path) -> int:
        """Does what `Processes.start` does, in a new container."""
        name = f"farm-{secrets.token_hex(8)}"
        self._folders.append(folder := self._workspace.channel / name)
        (folder / "bin").mkdir(parents=True)
        for shim in (folder / "bin" / "python", folder / "bin" / "python3"):
            shim.write_text('#!/bin/sh\nexec "$FARM_PYTHON" "$@"\n')
            shim.chmod(0o755)
        for pipe in ("output", "status", "idle"):
            os.mkfifo(folder / pipe)
        (folder / "command").write_bytes(os.fsencode(self._command_file(script, env, cwd)))
        shared = self._shared | ({Path(env["FARM_TRACE"]): False} if "FARM_TRACE" in env else {})
        spec = ContainerSpec(
            name=name,
            image=self._image.reference,
            variable=self._processes.mark,
            mounts=mounts_for(shared, self._workspace.tmp),
            gpus=self._gpus,
            read_only=self.read_only,
            options=self._options,
            bash_arguments=[CONTAINER_SCRIPT, str(folder)],
        )
        # An engine removes the container by itself, unless it is killed first.
        if removal := self.engine.remove(name):
            self._removals.enter_context(run_if_killed([self.engine.program, *removal], self._inherited))
            self._removals.callback(self.engine.ask, *removal)
        ends = os.open(folder / "output", os.O_RDONLY | os.O_NONBLOCK), os.open(folder / "output", os.O_WRONLY)
        arguments = ["-c", _STAND_IN, str(folder), *self.engine.run(spec)]
        return self._processes.start_bash(arguments, self._inherited, cwd, ends, contained=True)

    def _command_file(self, script: str, env: Env, cwd: Path) -> str:
        """The variables go in a file, since an engine would show them to all its users, and change some values."""
        job, written = self._spec.job, self._spec.stage.env
        own = {*written, *job.secrets, "CUDA_VISIBLE_DEVICES"}
        # The image has no account of this user, and torch asks for a name.
        env = {"USER": psutil.Process().username()} | env
        if "HOME" not in written:
            env["HOME"] = str(self._workspace.home)
        lines, odd_names = [], []
        if "FARM_TRACE" in env and "BASH_ENV" not in written:
            lines.append("export FARM_BASH_ENV=${BASH_ENV-}")
            env.pop("FARM_BASH_ENV", None)
        if "PYTHONPATH" not in written:
            lines.append(f"export PYTHONPATH={shlex.quote(str(BOOT_FOLDER))}${{PYTHONPATH:+:$PYTHONPATH}}")
            env.pop("PYTHONPATH", None)
        for name, value in env.items():
            is_own = name in own or value != self._inherited.get(name)
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                odd_names += [f"{name}={value}"] * is_own
            elif is_own:
                lines.append(f"export {name}={shlex.quote(value)}")
            elif self._holds_inside(name, value):
                lines.append(f"[[ -v {name} ]] || export {name}={shlex.quote(value)}")
        python = re.sub(r"^(?=[\d.]+$)", "python", job.python or "")
        settings = {"cwd": str(cwd), "script": script, "python": python}
        lines += [f"__farm_{name}={shlex.quote(value)}" for name, value in settings.items()]
        lines.append(f"__farm_env=({shlex.join(['env', *odd_names]) if odd_names else ''})")
        return "\n".join(lines) + "\n"

    def _holds_inside(self, name: str, value: str) -> bool:
        """False for an inherited variable that names what only the node has, as SSL_CERT_FILE and CUDA_HOME do."""
        paths = (Path(each) for each in value.split(os.pathsep) if each.startswith("/") and os.path.exists(each))
        return not _OF_THE_NODE.fullmatch(name) and all(is_within(path, self._shared) for path in paths)

    def blame(self, outcome: Outcome, crashed: int | None) -> Outcome:
        """Returns the outcome as it is, unless the engine caused it. `crashed` is the first copy that failed."""
        suspects = self._folders if crashed is None else [self._folders[crashed]]
        for folder in suspects if outcome.how not in ("cancelled", "finished") else ():
            if not (folder / "started").exists():
                said = last_line((folder / "engine.log").read_text(errors="replace"))
                return Outcome(how="error", message=f"{self.engine.name} could not start {self._name}: {said}")
            if crashed is not None and (folder / "gone").exists():
                return Outcome(how="lost", message="its container was killed")
        return outcome
