"""Every path of the farm's home and of a run folder."""

import hashlib
import os
import re
import secrets
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic_core import ValidationError, to_json

from farm.model.causes import Comparison
from farm.model.context import Trace
from farm.model.result import FORMAT, RunResult
from farm.util.errors import InputError

T = TypeVar("T")


def farm_home() -> Path:
    return Path(os.environ.get("FARM_HOME") or ".farm").expanduser().absolute()


def make_home() -> Path:
    """Creates the farm's home. The default one is inside the user's repository, so it gets a .gitignore."""
    home = farm_home()
    home.mkdir(parents=True, exist_ok=True)
    if home.name == ".farm" and not (home / ".gitignore").exists():
        (home / ".gitignore").write_text("*\n")
    return home


def node_scratch() -> Path:
    return Path(os.environ.get("FARM_SCRATCH") or Path.home() / ".cache" / "regression-farm").absolute()


def is_generated(path: Path) -> bool:
    """True for what lies in a user's folder without being their source: the farm's own files, caches and the like."""
    if path.name in (".git", ".farm", "__pycache__") or path == farm_home():
        return True
    return any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "driver.lock"))


def repository_of(folder: Path) -> Path:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)


def slug(name: str) -> str:
    """Turns a name into a folder name that no other name gets, even on a file system that ignores case."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:60]
    return plain if plain == name else f"{plain}.{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip(".")


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def result_json(result: RunResult) -> bytes:
    return to_json(result, indent=1, inf_nan_mode="null") + b"\n"


@cache
def _adapter(kind: type) -> Any:
    # Runners import this module too, and they start faster without pydantic.
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _read(path: Path, kind: type[T]) -> T | None:
    """Returns None if the file is missing or damaged."""
    try:
        return cast(T, _adapter(cast(type, kind)).validate_json(path.read_bytes()))
    except (OSError, ValueError):
        return None


class StageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.charts = path / "charts.json"
        self.record, self.comparison = path / "record.json", path / "comparison.json"

    def write_record(self, trace: Trace) -> None:
        # A record may hold NaN, which must come back as it was.
        write_atomically(self.record, to_json(trace, inf_nan_mode="constants"))

    def read_record(self) -> Trace | None:
        return _read(self.record, Trace)

    def write_comparison(self, comparison: Comparison) -> None:
        write_atomically(self.comparison, to_json(comparison, inf_nan_mode="null"))

    def read_comparison(self) -> Comparison | None:
        return _read(self.comparison, Comparison)

    def log(self, node: int = 0) -> Path:
        return self.path / (f"log.node{node}.txt" if node else "log.txt")

    def events(self, node: int = 0) -> Path:
        return self.path / (f"events.node{node}.jsonl" if node else "events.jsonl")


class SlurmJobFiles:
    """The files in a run folder through which a batch job and its user talk."""

    PATTERN = "slurm-job.*"

    def __init__(self, folder: "RunFolder", job: str) -> None:
        self.log, self.stop_request, self.exit_status = (
            folder.path / f"slurm-job.{job}.{kind}" for kind in ("log", "stop", "exit")
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.stages = path, path / "stages"
        self.result, self.junit, self.report = path / "result.json", path / "junit.xml", path / "report.html"
        self.log = path / "farm.log"
        """The farm's own decisions. What the jobs print is under `stages`."""
        self.trials = path / "trials"
        """The runs of other revisions, for a comparison or a bisection."""
        self.remote = path / "remote.json"
        """The address and id of a run whose driver is on a cluster's head."""
        self.fetched = path / "fetched"
        """Exists once a remote run has ended and all of its folder has been copied here."""
        self.awaits_fetch = path / ".awaits-fetch"
        """Exists on a cluster's head, from a submitted run's start until its end has been fetched."""
        self.lock = path / "driver.lock"
        """The driver holds a lock on this file for as long as it lives."""
        self.stop_request = path / "stop-requested"
        self.slurm = path / "slurm-job.json"
        """What was submitted with --slurm, and as which job."""

    @classmethod
    def for_run(cls, run: str, out: Path | None = None) -> "RunFolder":
        return cls(out.absolute() if out else farm_home() / "runs" / run)

    def stage(self, job: str, stage: str) -> StageFolder:
        return StageFolder(self.stages / slug(job) / slug(stage))

    def write_result(self, result: RunResult) -> None:
        write_atomically(self.result, result_json(result))

    def read_result(self) -> RunResult:
        try:
            result: RunResult = _adapter(RunResult).validate_json(self.result.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {self.result}: {error.strerror}") from None
        except ValidationError as error:
            raise InputError(f"{self.result} is not a farm result: {error.errors()[0]['msg']}") from None
        if result.format > FORMAT:
            raise InputError(f"{self.result} has format {result.format}, from a newer farm; upgrade to read it")
        return result
