"""Finds the run folder that a command means."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from farm.model.paths import RunFolder, farm_home
from farm.model.plan import Plan
from farm.util.errors import InputError


def _id_in(folder: RunFolder) -> str | None:
    for file in (folder.remote, folder.result):
        with suppress(OSError, ValueError, KeyError):
            return str(json.loads(file.read_bytes())["run"])
    return None


def _listed(prefix: str = "") -> Iterator[RunFolder]:
    """Newest first. A folder given by --out may since have been used by another run."""
    entries = [each for each in (farm_home() / "runs").glob("*") if each.name.startswith(prefix)]
    for entry in sorted(entries, key=lambda each: (each.name[:15], each.lstat().st_mtime_ns), reverse=True):
        if _id_in(folder := RunFolder(entry.resolve())) == entry.name:
            yield folder


def find_folder(run: str) -> RunFolder:
    """From a folder, an id, the start of one, or `last`."""
    if _id_in(folder := RunFolder(Path(run).absolute())):
        return folder
    matching = _listed("" if run == "last" else run)
    found = next(matching, None)
    if found is None:
        raise InputError(f"there is no run {'yet' if run == 'last' else repr(run)} under {farm_home()}")
    if run != "last" and next(matching, None):
        raise InputError(f"several runs begin with {run!r}")
    return found


def run_id(run: str) -> str:
    """A run folder stands for its run."""
    return _id_in(RunFolder(Path(run))) or run


def jobs_to_rerun(plan: Plan, out: Path | None) -> set[str]:
    """Whole jobs, since their stages share files. Those that the last run did not have stay out."""
    folders = [RunFolder(out)] if out and RunFolder(out).result.exists() else _listed()
    for folder in folders:
        if folder.result.exists() and (result := folder.read_result()).suite == plan.name:
            return {job.name for job in result.jobs if job.status != "passed"}
    raise InputError(f"--rerun-failed: there is no earlier run of {plan.name} under {farm_home()}")
