"""The paths of a stage on its node, and the removal of old job folders."""

import fcntl
import io
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from farm.model.paths import StageFolder, node_scratch, slug
from farm.runner import archives
from farm.runner.messages import AttemptSpec
from farm.runner.storage import open_stored
from farm.util.cleanup import temporary_folder

KEEP_PASSED_DAYS, KEEP_FAILED_DAYS = 2, 14
_PASSED = "passed"


@contextmanager
def once(marker: Path) -> Iterator[bool]:
    """Yields True to the first caller, and makes the others wait for it. After an error, the next one gets True."""
    marker.parent.mkdir(parents=True, exist_ok=True)
    with marker.with_name(marker.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield not marker.exists()
        marker.touch()


class Workspace:
    def __init__(self, spec: AttemptSpec, node: str) -> None:
        self._spec = spec
        self.scratch = spec.local.home if spec.local else node_scratch()
        # Nodes may share a disk without knowing it.
        self._run = self.scratch / "jobs" / (spec.run if spec.local else f"{spec.run}.{node[:8]}")
        self._job = self._run / slug(spec.job.name)
        self.job_dir = self._job / f"dir{spec.generation or ''}"
        # These two stand in for the node's own in the job's containers.
        self.home, self.tmp = (self._job / f"{name}{spec.generation or ''}" for name in ("home", "tmp"))
        self._markers = self._job / f"marks{spec.generation or ''}"
        self.root = spec.local.folder if spec.local else spec.shared_folder or self._run / ".suite"
        self.cwd = self.root / spec.subfolder
        stage_folder = spec.local.stage_folder if spec.local else self._job / "stages" / slug(spec.key)
        self.stage_folder = StageFolder(stage_folder)
        for folder in (self.job_dir, stage_folder):
            folder.mkdir(parents=True, exist_ok=True)
        (self._job / _PASSED).unlink(missing_ok=True)
        self._cleanup = ExitStack()
        # The path must be short, because a job's own Ray puts sockets here, and local, because it holds a named pipe.
        self.channel = self._cleanup.enter_context(temporary_folder(parent="/tmp"))

    def marker(self, name: str) -> Path:
        return self._markers / slug(name)

    def run_marker(self, name: str) -> Path:
        """A marker that all jobs of the run share on this node."""
        return self._run / f".{slug(name)}"

    def fetch_files(self) -> bool:
        """Fetches the suite's folder and the job's files. Returns False if a failed attempt overwrote some of them."""
        spec = self._spec
        if spec.local is None and spec.fetch_suite:
            with once(self._run / ".suite.done") as needed:
                if needed:
                    archives.unpack(io.BytesIO(spec.fetch_suite()), self.root)
        if spec.roll_back_to is not None and not archives.roll_back(self.job_dir, spec.roll_back_to):
            return False
        for name in spec.stored if spec.storage else ():
            with once(self.marker(name)) as needed:
                if needed:
                    with open_stored(str(spec.storage), name, "rb") as file:
                        archives.unpack(file, self.job_dir)
        return True

    def store(self, names: list[str]) -> str | None:
        spec = self._spec
        if not spec.storage or not names:
            return None
        name = f"{spec.run}/{slug(spec.job.name)}/{slug(spec.stage.name)}.{spec.generation}.tar"
        with once(self.marker(name)), open_stored(spec.storage, name, "wb") as file:
            archives.pack(self.job_dir, names, file)
        return name

    def close(self, passed: bool) -> None:
        self._cleanup.close()
        with suppress(OSError):
            (self._job / (_PASSED if passed else "failed")).touch()


def prune(scratch: Path) -> None:
    """Removes old job folders and unused environments. The folders of failed jobs are kept longer."""
    now = time.time()

    def older(path: Path, days: float) -> bool:
        return now - path.stat().st_mtime > days * 86400

    for run in (scratch / "jobs").glob("*"):
        with suppress(OSError):
            if run.is_symlink() or not older(run, KEEP_PASSED_DAYS):
                continue
            for job in run.glob("[!.]*"):
                passed = (job / _PASSED).exists() and not (job / "failed").exists()
                if older(job, KEEP_PASSED_DAYS if passed else KEEP_FAILED_DAYS):
                    status = run.stat()
                    shutil.rmtree(job, ignore_errors=True)
                    os.utime(run, ns=(status.st_atime_ns, status.st_mtime_ns))
            if not any(run.glob("[!.]*")):
                shutil.rmtree(run, ignore_errors=True)
    for marker in (scratch / "environments").glob("*.done"):
        with suppress(OSError):
            if older(marker, KEEP_FAILED_DAYS):
                marker.unlink()
                shutil.rmtree(marker.with_suffix(""), ignore_errors=True)
