"""Who has a run folder, who has a concurrency group, and how a run is asked to stop."""

from __future__ import annotations

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.model.paths import RunFolder, farm_home, make_home, slug, write_atomically
from farm.util.errors import InputError


@contextmanager
def own_folder(folder: RunFolder, run: str) -> Iterator[None]:
    """Clears what an earlier run left, and nothing else."""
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
        listed = RunFolder.under_home(run).path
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


class Concurrency:
    """The newest run of a group writes its id, under the farm's home and in the cluster. Older ones see it."""

    def __init__(self, group: str, run: str) -> None:
        from ray.experimental import internal_kv

        self._run, self._key = run, f"regression-farm/concurrency/{group}".encode()
        self._file: Path = farm_home() / "concurrency" / slug(group)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file, run.encode())
        internal_kv._internal_kv_put(self._key, run.encode(), overwrite=True)

    def successor(self) -> str | None:
        from ray.experimental import internal_kv

        claims = [internal_kv._internal_kv_get(self._key) or b""]
        with suppress(OSError):
            claims.append(self._file.read_bytes())
        return next((claim.decode() for claim in claims if claim and claim != self._run.encode()), None)
