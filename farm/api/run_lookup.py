"""Finds the run that a command names, here or on a cluster's head."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.driver.dead_runs import end_dead_run, is_unfinished, mark_dead
from farm.driver.folder_lock import has_driver
from farm.model.paths import RunFolder, farm_home
from farm.model.plan import Plan
from farm.model.result import RunResult
from farm.util.errors import InputError

if TYPE_CHECKING:
    from farm.remote.client import RemoteRun
    from farm.remote.slurm import SlurmRun


class NoSuchRun(InputError):
    """No run folder has this name, though the history may know it."""


def _ids_in(folder: RunFolder) -> Iterator[str]:
    """The run's own id, and the one that it was submitted under. They differ for a repeat."""
    for file in (folder.result, folder.remote, folder.slurm):
        with suppress(OSError, ValueError, KeyError, TypeError):
            yield str(json.loads(file.read_bytes())["run"])


def _id_in(folder: RunFolder) -> str | None:
    return next(_ids_in(folder), None)


def _listed(prefix: str = "") -> Iterator[RunFolder]:
    """The runs under the farm's home, newest first, without those whose --out folder a later run has taken."""
    entries = [each for each in (farm_home() / "runs").glob("*") if each.name.startswith(prefix)]
    for entry in sorted(entries, key=lambda each: (each.name[:15], each.lstat().st_mtime_ns), reverse=True):
        if entry.name in _ids_in(folder := RunFolder(entry.resolve())):
            yield folder


def _find_folder(run: str) -> RunFolder:
    """`run` is a folder, an id, the start of an id, or `last`."""
    if _id_in(folder := RunFolder(Path(run).absolute())):
        return folder
    matching = _listed("" if run == "last" else run)
    found = next(matching, None)
    if found is None:
        raise NoSuchRun(f"there is no run {'yet' if run == 'last' else repr(run)} under {farm_home()}")
    if run != "last" and next(matching, None):
        raise InputError(f"several runs begin with {run!r}")
    return found


def run_id(run: str, jobs: Sequence[str] = ()) -> str:
    """If `run` is a run folder, returns its run's id, or that of the run from which it has kept all of `jobs`."""
    folder, origins = RunFolder(Path(run)), set()
    with suppress(InputError):
        results = folder.read_result().jobs if jobs else []
        origins = {job.kept_from for job in results if job.name in jobs or job.name.partition("[")[0] in jobs}
    return (origins.pop() if len(origins) == 1 else None) or _id_in(folder) or run


def plan_rerun(plan: Plan, suite: Plan, out: Path | None) -> Plan:
    """Narrows the plan to the jobs that the last run did not pass. A job reruns whole, since its stages share files.

    If that run is in `out`, its other jobs are kept there, unless `suite`, the plan before any `-k`, has lost them.
    """
    in_place = bool(out and RunFolder(out).result.exists())
    for folder in [RunFolder(out)] if out and in_place else _listed():
        if folder.result.exists() and (result := folder.read_result()).suite == plan.name:
            failed = {job.name for job in result.jobs if job.status != "passed"}
            jobs = tuple(job for job in plan.jobs if job.name in failed)
            others = {job.name for job in suite.jobs} - {job.name for job in jobs}
            return replace(
                plan, jobs=jobs, kept_jobs=tuple(job.name for job in result.jobs if in_place and job.name in others)
            )
    where = f"in {out}" if in_place else f"under {farm_home()}"
    raise InputError(f"--rerun-failed: there is no earlier run of {plan.name} {where}")


class FoundRun:
    """A run that may still be going, and whose driver may be elsewhere."""

    def __init__(self, run: str, address: str | None = None) -> None:
        try:
            folder = _find_folder(run)
        except InputError:
            if not address or run == "last":
                raise
            folder = RunFolder.for_run(run)
        self.folder = folder
        self.remote: RemoteRun | None = None
        self.slurm: SlurmRun | None = None
        if folder.slurm.exists():
            from farm.remote import slurm

            self.slurm = slurm.SlurmRun(folder)
        was_submitted = folder.remote.exists() or (address and not folder.result.exists())
        if was_submitted and not (folder.result.exists() and folder.fetched.exists()):
            # The client brings the whole driver with it, which a run on this machine does not need.
            from farm.remote import client

            saved = json.loads(folder.remote.read_bytes()) if folder.remote.exists() else {"run": run_id(run)}
            self.remote = client.RemoteRun(address or saved["address"], saved["run"], folder)
            # This fails for a run that the cluster does not know, before a folder is made for it.
            self.remote.has_ended()
            self.remote.remember()

    def is_running(self) -> bool:
        submitted = self.remote or self.slurm
        return not submitted.has_ended() if submitted else has_driver(self.folder)

    def refresh(self) -> bool:
        """Brings a remote run's folder up to date, and returns True if the run is still going."""
        if self.remote is None:
            return self.is_running()
        self.remote.fetch()
        return not self.folder.fetched.exists()

    def result(self, running: bool) -> RunResult:
        """What result.json holds. A run that has no end and no driver is an `error`."""
        if not running:
            end_dead_run(self.folder)
        result = self.folder.read_result()
        if running and (self.remote or self.slurm):
            # Between two repeats, and while the job ends, result.json already has a run's verdict.
            result.status = "running"
            result.notices += [self.slurm.describe()] if self.slurm else []
        # The folder may be a copy, or read-only.
        if not running and is_unfinished(result):
            mark_dead(result, self.folder.result.stat().st_mtime)
        return result

    def request_stop(self) -> None:
        submitted = self.remote or self.slurm
        submitted.stop() if submitted else self.folder.stop_request.touch()
