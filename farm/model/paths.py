"""Every path of the farm's home and of a run folder."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import ValidationError, to_json

from farm.model.result import FORMAT, RunResult
from farm.util.errors import InputError


def farm_home() -> Path:
    return Path(os.environ.get("FARM_HOME") or ".farm").expanduser().absolute()


def make_home() -> Path:
    """The default one lies in the user's repository, and keeps itself out of git."""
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


def slug(name: str) -> str:
    """A folder name that no other name gets, even where the file system ignores case."""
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


@dataclass(frozen=True)
class StageFolder:
    path: Path

    def log(self, node: int = 0) -> Path:
        return self.path / (f"log.node{node}.txt" if node else "log.txt")

    def events(self, node: int = 0) -> Path:
        return self.path / (f"events.node{node}.jsonl" if node else "events.jsonl")

    @property
    def charts(self) -> Path:
        """JSON: the stage's curves, thinned, with what each was compared with."""
        return self.path / "charts.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def under_home(cls, run: str) -> RunFolder:
        return cls(farm_home() / "runs" / run)

    @classmethod
    def for_run(cls, run: str, out: Path | None) -> RunFolder:
        return cls(out.absolute()) if out else cls.under_home(run)

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def junit(self) -> Path:
        return self.path / "junit.xml"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def log(self) -> Path:
        """The farm's own decisions. What the jobs print is under `stages`."""
        return self.path / "farm.log"

    @property
    def stages(self) -> Path:
        return self.path / "stages"

    @property
    def trials(self) -> Path:
        """The runs of other revisions, for a comparison or a bisection."""
        return self.path / "trials"

    @property
    def remote(self) -> Path:
        """JSON: the address and id of a run whose driver is elsewhere."""
        return self.path / "remote.json"

    @property
    def fetched(self) -> Path:
        """Marks that a remote run has ended and is all here."""
        return self.path / "fetched"

    @property
    def lock(self) -> Path:
        """Held by the driver for as long as it lives."""
        return self.path / "driver.lock"

    @property
    def stop_request(self) -> Path:
        return self.path / "stop-requested"

    def stage(self, job: str, stage: str) -> StageFolder:
        return StageFolder(self.stages / slug(job) / slug(stage))

    def write_result(self, result: RunResult) -> None:
        write_atomically(self.result, result_json(result))

    def read_result(self) -> RunResult:
        # Runners import this module too, and they start faster without pydantic.
        from pydantic import TypeAdapter

        try:
            result = TypeAdapter(RunResult).validate_json(self.result.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {self.result}: {error.strerror}") from None
        except ValidationError as error:
            raise InputError(f"{self.result} is not a farm result: {error.errors()[0]['msg']}") from None
        if result.format > FORMAT:
            raise InputError(f"{self.result} has format {result.format}, from a newer farm; upgrade to read it")
        return result
