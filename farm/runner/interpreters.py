"""The Python that a job runs with: the farm's, another, or one with packages of its own."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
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
    """Names an environment by all that goes into it, so that it is built again only when some of that changes."""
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
    """The state of a source folder that pip copies. It is taken once a run, since stages may write files there."""

    def is_source(path: Path) -> bool:
        return not (is_generated(path) or path.suffix == ".egg-info" or path == folder / "build")

    saved = workspace.run_marker(f"source {folder}")
    with once(saved) as needed:
        if needed:
            files = sorted(entry for entry in list_folder(folder, is_source).items() if entry[1] != SUBFOLDER)
            saved.write_text(hashlib.sha256(json.dumps(files).encode()).hexdigest())
    return saved.read_text()


def first_on_path(python: Path, workspace: Workspace) -> list[str]:
    """Folders that make `python` this interpreter, and bring its scripts."""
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
def _import_path(python: Path) -> list[str]:
    if python == Path(sys.executable):
        return sys.path
    try:
        script = "import json, sys; print(json.dumps(sys.path))"
        printed = subprocess.run([python, "-E", "-c", script], capture_output=True, timeout=60, check=True).stdout
        return list(json.loads(printed.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return []


def installed_packages(python: Path) -> dict[str, str]:
    """From the names of their metadata folders, which is far quicker than reading them."""
    packages: dict[str, str] = {}
    for folder in _import_path(python):
        if "thirdparty_files" not in folder and os.path.isdir(folder):
            packages = _packages_in(folder, os.stat(folder).st_mtime_ns) | packages
    return packages


@cache
def _packages_in(folder: str, changed: int) -> dict[str, str]:
    entries = (each.removesuffix(".dist-info") for each in os.listdir(folder) if each.endswith(".dist-info"))
    return {name.lower().replace("_", "-"): version for name, _, version in (each.partition("-") for each in entries)}
