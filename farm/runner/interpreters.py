"""The Python that a job runs with: the farm's, another, or one with packages of its own."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

from farm.model.paths import is_generated
from farm.model.plan import JobPlan
from farm.runner.archives import SUBFOLDER, list_folder
from farm.runner.workspace import Workspace, once
from farm.util.errors import FarmError


def choose_interpreter(job: JobPlan, workspace: Workspace, search_path: str, run: Callable[[str], bool]) -> Path:
    """Builds the job's environment if this node lacks it. `run` runs a script into the stage's log."""
    python = Path(sys.executable)
    if job.python:
        name = os.path.expanduser(job.python)
        name = f"python{name}" if re.fullmatch(r"[\d.]+", name) else name
        found = shutil.which(workspace.cwd / name if "/" in name else name, path=search_path)
        if found is None:
            raise FarmError(f"this node has no interpreter {job.python!r}")
        python = Path(found)
    if not job.packages:
        return python
    folder = workspace.scratch / "environments" / _digest(python, job.packages, workspace)
    with once(folder.with_suffix(".done")) as needed:
        create = shlex.join([str(python), "-m", "venv", "--clear", str(folder)])
        install = shlex.join([str(folder / "bin" / "python"), "-m", "pip", "install", "--no-input", *job.packages])
        if needed and not run(f"{create} && {install}"):
            raise FarmError(f"the environment with {' '.join(job.packages)} could not be built; see the log")
    return folder / "bin" / "python"


def _digest(python: Path, packages: tuple[str, ...], workspace: Workspace) -> str:
    """Hashes everything that goes into an environment, so that it is rebuilt only when something changes."""
    parts = [str(python.resolve()), *packages]
    for option, word in pairwise(("", *packages)):
        local = workspace.cwd / word.partition("[")[0]
        with suppress(OSError):
            if local.is_file():
                parts.append(hashlib.sha256(local.read_bytes()).hexdigest())
            elif (word[0] == "." or "/" in word) and local.is_dir():
                parts.append(str(local.resolve()))
                if option not in ("-e", "--editable"):
                    parts.append(_source_digest(local.resolve(), workspace))
    if "--pre" in packages:
        parts.append(time.strftime("%F", time.gmtime()))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _source_digest(folder: Path, workspace: Workspace) -> str:
    """Hashes a source folder that pip copies. This is done once a run, since stages may write files there."""

    def is_source(path: Path) -> bool:
        return not (is_generated(path) or path.suffix == ".egg-info" or path == folder / "build")

    saved = workspace.run_marker(f"source {folder}")
    with once(saved) as needed:
        if needed:
            files = sorted(entry for entry in list_folder(folder, is_source).items() if entry[1] != SUBFOLDER)
            saved.write_text(hashlib.sha256(json.dumps(files).encode()).hexdigest())
    return saved.read_text()


def first_on_path(python: Path, workspace: Workspace) -> list[str]:
    """The folders to put first on PATH, so that `python` and its scripts belong to this interpreter."""
    with suppress(OSError):
        if (python.parent / "python").samefile(python):
            return [str(python.parent)]
    shims = workspace.channel / "bin"
    shims.mkdir(exist_ok=True)
    for name in ("python", "python3"):
        (shims / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"\n')
        (shims / name).chmod(0o755)
    return [str(shims), str(python.parent)]


@cache
def _import_path(python: Path, env: tuple[tuple[str, str], ...]) -> list[str]:
    if python == Path(sys.executable):
        return sys.path
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        command = [str(python), "-E", "-c", "import json, sys; print(json.dumps(sys.path))"]
        return list(json.loads(subprocess.check_output(command, env=dict(env), timeout=60).splitlines()[-1]))
    return []


def installed_packages(python: Path, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Reads the versions from the names of the metadata folders, which is far quicker than opening them."""
    path = _import_path(python, tuple(env.items()))
    # Ray puts its own copies of a few packages on the path. Where two folders have a package, the earlier one counts.
    folders = [folder for folder in reversed(path) if folder and "thirdparty_files" not in folder]
    return versions_in(each for folder in folders for each in Path(folder).glob("*.dist-info"))


def versions_in(metadata_folders: Iterable[Path]) -> dict[str, str]:
    entries = (each.stem.partition("-") for each in metadata_folders)
    return {name.lower().replace("_", "-"): version for name, _, version in entries}
