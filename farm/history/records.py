"""The plain data that goes into the history and comes out of it."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from math import isfinite
from operator import lt
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from farm.judging.waivers import FACT
from farm.model.context import Baseline, Trace, Waiver
from farm.model.curve import Curve
from farm.model.plan import JobPlan, StagePlan
from farm.model.verdict import Finding, Status
from farm.util.masking import KNOWN
from farm.util.private_text import hide_text, stand_in

_adapter: Any = cache(TypeAdapter)
_KEY_PARTS = {
    "suite": "the suite's name",
    "hardware": "the hardware",
    "run": "the command",
    "processes": "the process count",
    "gpus": "the GPU count",
    "seed": "the seed",
}


@dataclass(frozen=True, kw_only=True)
class StageKey:
    """What a baseline belongs to. If any part changes, the stage learns a new one."""

    suite: str
    job: str
    stage: str
    hardware: str
    run: str
    processes: int
    gpus: float
    seed: int | None = None

    @classmethod
    def of(cls, suite: str, job: JobPlan, stage: StagePlan, hardware: str) -> StageKey:
        nodes = stage.resources.nodes
        return cls(
            suite=suite,
            job=job.name,
            stage=stage.name,
            hardware=hardware,
            run=stage.run.strip(),
            processes=(stage.processes or 1) * nodes,
            gpus=float(stage.resources.gpus * nodes),
            seed=stage.seed,
        )

    def _parts(self) -> dict[str, Any]:
        """A stage with no seed keeps the key that it had before suites could give one."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def identity(self) -> str:
        """What the history keeps, so that it can say later which part has changed."""
        return json.dumps(self._parts() | {"run": KNOWN.text(self.run)}, sort_keys=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._parts(), sort_keys=True).encode()).hexdigest()[:32]

    def changes_from(self, identity: str) -> str:
        old, new = ({"seed": "none"} | json.loads(each) for each in (identity, self.identity))
        # An imported run has only a stand-in for its command.
        for each in (old, new):
            each |= {"run": stand_in(each["run"]), "suite": hide_text(each["suite"])}
        return " and ".join(
            f"{what} changed" + ("" if part == "run" else f" from {old[part]} to {new[part]}")
            for part, what in _KEY_PARTS.items()
            if old[part] != new[part]
        )


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The code and packages that a stage ran with."""

    run: str = ""
    commit: str | None = None
    dirty: bool = False
    packages: dict[str, str] = field(default_factory=dict)

    def changes_since(self, good: Provenance) -> list[str]:
        changes = []
        if self.commit and good.commit and self.commit != good.commit:
            changes.append(f"commit {good.commit[:10]} -> {self.commit[:10]}")
        if self.dirty or good.dirty:
            changes.append(f"{'this run' if self.dirty else 'that run'} had uncommitted changes")
        return changes + self.packages_changed_since(good)

    def packages_changed_since(self, good: Provenance) -> list[str]:
        changes = []
        for name in sorted(self.packages | good.packages) if self.packages and good.packages else ():
            then, now = good.packages.get(name, "absent"), self.packages.get(name, "absent")
            if then not in (now, hide_text(now)):
                changes.append(f"{name} {then} -> {now}")
        return changes


@dataclass(kw_only=True)
class BaselineLookup:
    baseline: Baseline = field(default_factory=Baseline)
    last_good: Provenance | None = None
    reset: str = ""
    """Why the stage has no baseline although it has run before."""
    notices: list[str] = field(default_factory=list)
    """What was damaged, and so left out."""


@dataclass(frozen=True, kw_only=True)
class StoredStage:
    run: str
    suite: str
    started: float
    commit: str | None
    job: str
    stage: str
    status: Status
    trusted: bool
    accepted: bool
    seconds: float
    last_step: int | None
    final_loss: float | None
    reason: str = ""
    """For an `error`, why the farm could not judge it."""


@dataclass
class Acceptance:
    """What `farm accept` did."""

    stages: list[StoredStage] = field(default_factory=list)
    findings: dict[tuple[str, str], list[Finding]] = field(default_factory=dict)
    """The accepted findings, by job and stage."""
    refused: list[str] = field(default_factory=list)
    """Each stage that cannot be accepted, with the reason."""


def pack(value: object) -> bytes:
    return zlib.compress(to_json(value, inf_nan_mode="constants"), 1)


def pack_trace(trace: Trace, findings: str) -> bytes:
    """The findings go in too, because zlib has a checksum, and a flipped bit in their own column may still decode."""
    return pack(vars(trace) | {"findings": findings})


class Damaged(Exception):
    """A stored value is not what was written."""


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (zlib.error, ValueError, TypeError, KeyError) as error:
        raise Damaged from error


def unpack_trace(data: Any, run: str) -> tuple[Trace, str | None]:
    """Returns the trace and the copy of the findings, which the first release did not keep."""
    with _decoding():
        fields = from_json(zlib.decompress(data))
        parts = {name: fields[name] for name in ("curves", "leads", "facts")}
        trace = _adapter(Trace).validate_python(parts | {"run": run})
        _adapter(list[Waiver]).validate_python(trace.facts.get(FACT, []))
        if not all(map(_is_whole, trace.curves.values())):
            raise Damaged
        return trace, fields.get("findings")


def _is_whole(curve: Curve) -> bool:
    steps, values = curve.steps, curve.values
    return 0 < len(steps) == len(values) and all(map(lt, steps, steps[1:])) and all(map(isfinite, values))


def unpack_packages(data: Any) -> dict[str, str]:
    with _decoding():
        return dict(_adapter(dict[str, str]).validate_json(zlib.decompress(data)))


def unpack_findings(text: Any) -> list[Finding]:
    with _decoding():
        return list(_adapter(list[Finding]).validate_python(json.loads(text)))
