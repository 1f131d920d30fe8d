"""A driver locks its run folder, which also shows other commands that it is alive."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.model.paths import RunFolder, make_home
from farm.util.errors import InputError


@contextmanager
def own_folder(folder: RunFolder, run: str) -> Iterator[None]:
    """Locks the folder, and removes what an earlier run left in it. The user's own files are never touched."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        was_a_run = folder.lock.exists()
        parts = (folder.stages, folder.trials, folder.result, folder.junit, folder.report)
        taken = [each.name for each in parts if each.exists()]
        if taken and not was_a_run:
            raise InputError(f"{folder.path} holds a {taken[0]} that no run wrote; give --out another folder")
        lock = folder.lock.open("a")
    except OSError as error:
        raise InputError(f"cannot use {folder.path} as the run folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {folder.path}") from None
        for file in (folder.result, folder.junit, folder.report, folder.stop_request, folder.remote, folder.fetched):
            file.unlink(missing_ok=True)
        for part in (folder.stages, folder.trials):
            shutil.rmtree(part, ignore_errors=True)
        if was_a_run:
            folder.log.write_text("")
        listed = RunFolder.for_run(run).path
        with suppress(OSError):
            (make_home() / "runs").mkdir(exist_ok=True)
            listed.symlink_to(folder.path)
        yield


def has_driver(folder: RunFolder) -> bool:
    with suppress(FileNotFoundError), folder.lock.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
