"""A driver locks its run folder, which also shows other commands that it is alive."""

import fcntl
import json
import os
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from farm.driver.allocation import JobState
from farm.model.paths import RunFolder, SlurmJobFiles, make_home, slug
from farm.util.disks import NO_ROOM, describe_error
from farm.util.errors import DiskFull, FarmError, InputError


@contextmanager
def own_folder(folder: RunFolder, run: str, kept_jobs: Collection[str] = (), slurm_job: str = "") -> Iterator[None]:
    """Locks the folder, and removes what an earlier run left in it. The user's own files are never touched.

    The files of `kept_jobs` stay. So does result.json then, until the new one replaces it: a kill must lose nothing.
    So do the files of `slurm_job`, if the folder was submitted as that job.
    """
    is_submitted = bool(slurm_job) and _submission(folder).get("job") == slurm_job
    if not is_submitted:
        refuse_if_queued(folder)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        was_a_run = folder.lock.exists()
        parts = (folder.stages, folder.trials, folder.result, folder.junit, folder.report)
        taken = [each.name for each in parts if each.exists()]
        if taken and not was_a_run:
            raise InputError(f"{folder.path} holds a {taken[0]} that no run wrote; give --out another folder")
        lock = folder.lock.open("a")
    except OSError as error:
        if error.errno in NO_ROOM:
            raise DiskFull(describe_error(error, {"the run folder": folder.path})) from None
        raise InputError(f"cannot use {folder.path} as the run folder: {error.strerror}") from None
    with lock:
        while not _try_lock(lock, fcntl.LOCK_EX):
            # A command that only looks at the folder, or ends a dead run in it, lets go in a moment.
            if has_driver(folder):
                raise InputError(f"another run is using {folder.path}")
            time.sleep(0.05)
        with suppress(OSError):
            # On NFS, closing another descriptor of this file could release the lock.
            lock.truncate(0)
            os.write(lock.fileno(), _place(folder))
        for file in (folder.junit, folder.report, folder.stop_request, folder.remote, folder.fetched):
            file.unlink(missing_ok=True)
        for file in () if is_submitted else folder.path.glob(SlurmJobFiles.PATTERN):
            if file != SlurmJobFiles(folder, slurm_job).log:
                file.unlink()
        # A submitted run has a result from the first, which `farm status` may be reading.
        if not (kept_jobs or is_submitted):
            folder.result.unlink(missing_ok=True)
        kept = set(map(slug, kept_jobs))
        for part in (folder.stages, folder.trials):
            for stale in [each for each in part.glob("*") if each.name not in kept] if kept else [part]:
                shutil.rmtree(stale, ignore_errors=True)
        if was_a_run and not kept:
            folder.log.write_text("")
        listed = RunFolder.for_run(run).path
        with suppress(OSError):
            (make_home() / "runs").mkdir(exist_ok=True)
            listed.symlink_to(folder.path)
        yield


def _submission(folder: RunFolder) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(folder.slurm.read_bytes()))
    return {}


def refuse_if_queued(folder: RunFolder) -> None:
    """A Slurm job holds no lock while it waits, and perhaps none that this machine sees while it runs."""
    submission, is_over = _submission(folder), True
    if (job := submission.get("job")) and not SlurmJobFiles(folder, job).exit_status.exists():
        with suppress(FarmError):
            is_over = JobState.of(job, submission["cluster"]).is_over
    if not is_over:
        raise InputError(f"Slurm job {job} is using {folder.path}")


def has_driver(folder: RunFolder) -> bool:
    with suppress(FileNotFoundError), folder.lock.open() as lock:
        return not _try_lock(lock, fcntl.LOCK_SH)
    return False


@contextmanager
def without_driver(folder: RunFolder) -> Iterator[bool]:
    """Yields True if the folder's driver is certainly gone. Drivers and other callers then wait for the block's end."""
    with folder.lock.open("rb") as lock:
        # A free lock proves nothing in a copy of the folder, or on another machine, which may not see our locks.
        if folder.remote.exists() or not _try_lock(lock, fcntl.LOCK_SH) or lock.read() not in (b"", _place(folder)):
            yield False
            return
        with folder.log.open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            yield True


def is_drivers_place(folder: RunFolder) -> bool:
    """True if the folder's driver ran on this machine, so that a free lock shows that it is gone."""
    return folder.lock.exists() and folder.lock.read_bytes() == _place(folder)


def _place(folder: RunFolder) -> bytes:
    return os.fsencode(f"{socket.gethostname()}:{folder.path.resolve()}")


def _try_lock(file: IO[Any], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
