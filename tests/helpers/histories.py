"""Writes a long made-up history quickly, with the rows that sweeps would have stored."""

import hashlib
import json
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cache

from sqlalchemy import func, insert, select, text

from farm.history.database import Database
from farm.history.records import StageKey, pack, pack_trace
from farm.history.summary_rows import series_rows, summary_row
from farm.history.tables import runs, series, stages, summaries
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.result import StageResult
from farm.model.verdict import Cause, Finding, worst

FIRST_NIGHT = 1_767_232_800  # 2026-01-01, 02:00 UTC


@dataclass
class Night:
    """What happens to one job on one night."""

    status: str = "passed"
    loss: float = 1.0
    """A factor on the losses. The next two are factors as well."""
    step_time: float = 1.0
    memory: float = 1.0
    accepted: bool = False
    flaky: bool = False
    finding: str = ""
    cause: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    """Versions in place of the usual ones. Those have a new torch every 90 nights."""


def usual_story(job: int, night: int) -> Night | None:
    """Of every 20 jobs, ten have something to show. A story returns None for a job that did not run."""
    match job % 20:
        case 1 if night % 50 >= 47:
            return Night(status="regressed", loss=1.05)
        case 2:
            return Night(flaky=night % 9 == 4, status="crashed" if night % 23 == 7 else "passed")
        case 3 | 13 if night >= 40:
            first = night % 40 == 0
            return Night(status="regressed" if first else "passed", accepted=first, loss=1.01 ** (night // 40))
        case 4:
            return Night(loss=1 + 0.0005 * min(max(night - 30, 0), 16))
        case 5:
            return Night(step_time=1.25 if night >= 25 else 1)
        case 6:
            return Night(memory=1 + 0.001 * night)
        case 7 if night % 31 == 11:
            return Night(status="error")
        case 8 if night % 7 == 6:
            return None
    return Night()


def key_of(job: int | str, suite: str = "nightly") -> StageKey:
    name = job if isinstance(job, str) else f"job-{job:03}"
    return StageKey(suite=suite, job=name, stage="train", hardware="H100 GPU", run="python x.py", processes=2, gpus=2.0)


def commit_of(night: int) -> str:
    return hashlib.sha1(str(night).encode()).hexdigest()


def run_of(night: int, suite: str = "nightly") -> str:
    day = time.strftime("%Y%m%d-%H%M%S", time.gmtime(FIRST_NIGHT + 86400 * night))
    return f"{day}-{hashlib.sha1(f'{suite}{night}'.encode()).hexdigest()[:12]}"


def generate(
    where: str | None,
    jobs: int | list[str] = 200,
    nights: int | range = 365,
    story: Callable[[int, int], Night | None] = usual_story,
    suite: str = "nightly",
    points: int = 20,
) -> None:
    """Adds the nights to the history. `jobs` is a count or the names, and `points` the length of a curve."""
    keys = [key_of(job, suite) for job in (range(jobs) if isinstance(jobs, int) else jobs)]
    names = [{"suite": suite, "job": key.job, "stage": key.stage, "baseline": key.digest, "identity": key.identity} for key in keys]  # fmt: skip
    with closing(Database(where, create=True)) as database, database.transaction(write=True) as connection:
        row_id = connection.scalar(select(func.max(stages.c.id))) or 0
        for night in range(nights) if isinstance(nights, int) else nights:
            rows = {stages: [], summaries: [], series: []}
            run, started, chance = run_of(night, suite), FIRST_NIGHT + 86400 * night, random.Random(night)
            for job, named in enumerate(names):
                if what := story(job, night):
                    row_id += 1
                    result, trace = _result(what), _trace(what, points, chance)
                    row = {"id": row_id, "run": run, **named, **_row(what, result, trace, night, started)}
                    rows[stages].append(row | ({"baseline": "", "identity": ""} if what.status == "error" else {}))
                    rows[summaries].append(summary_row(row_id, row, result, trace))
                    rows[series] += series_rows(row_id, trace)
            own = {"id": run, "suite": suite, "started": started, "ended": started + 3600, "dirty": False}
            status = worst(row["status"] for row in rows[stages])
            connection.execute(insert(runs), own | {"status": status, "git_commit": commit_of(night)})
            for table, values in rows.items():
                if values:
                    connection.execute(insert(table), values)
        if connection.dialect.name == "postgresql":
            connection.execute(text("SELECT setval(pg_get_serial_sequence('farm_stages', 'id'), :id)"), {"id": row_id})
            connection.execute(text("ANALYZE"))


def _result(what: Night) -> StageResult:
    result = StageResult(name="train", status=what.status, flaky=what.flaky, gpus=2.0, last_step=1000)
    if what.status == "regressed":
        message = what.finding or "loss is 5.00% above its baseline of 10 runs over its last 4 values"
        result.findings = [Finding(check="baseline", code="above-band", step=500, series="loss", message=message)]
        cause = what.cause or "weight_decay is 0.1; it was 0.01 in the last good run"
        result.causes, result.last_step, result.gpu_seconds_saved = [Cause(part="optimizer", message=cause)], 500, 500.0
    elif what.status != "passed":
        check, code, message = ("exit", "exit-status", "rank 0 exited with status 1")
        if what.status == "error":
            check, code, message = ("farm", "lost", "the node was lost; gave up after 3 attempts")
        result.findings, result.last_step = [Finding(check=check, code=code, message=what.finding or message)], None
    return result


def _trace(what: Night, points: int, chance: random.Random) -> Trace:
    if what.status not in ("passed", "regressed"):
        return Trace()
    steps = [1000 * (index + 1) // points for index in range(points if what.status == "passed" else points // 2)]
    level, seconds = what.loss * chance.gauss(1, 0.0004), 0.5 * what.step_time * chance.gauss(1, 0.01)
    loss = [round(level * (2 + 300 / (step + 50) + 0.004 * chance.random()), 5) for step in steps]
    curves = {
        "loss": Curve(steps, loss),
        "eval_loss": Curve(steps[4::5] or steps, [round(value + 0.1, 5) for value in loss[4::5] or loss]),
        "grad_norm": Curve(steps, [round(0.9 + 0.2 * chance.random(), 4) for _ in steps]),
        "lr": Curve(steps, [(1100 - step) / 1e6 for step in steps]),
    }
    facts = {
        "speed": {"source": "probe", "crowding": 0.0, "share": 1.0, "steady": seconds, "slowest": seconds},
        "memory": {"probe/host_memory": 4e9 * what.memory, "probe/gpu_memory_peak": 3e10 * what.memory},
    }
    return Trace(curves=curves, leads={name: name for name in curves}, facts=facts)


def _row(what: Night, result: StageResult, trace: Trace, night: int, started: float) -> dict:
    findings = json.dumps([asdict(finding) for finding in result.findings])
    return {
        "status": what.status,
        "trusted": what.accepted or (what.status == "passed" and not what.flaky),
        "accepted": started + 30000 if what.accepted else None,
        "seconds": 20 + 0.5 * what.step_time * (result.last_step or 0),
        "last_step": result.last_step,
        "final_loss": trace.loss.values[-1] if trace.loss else None,
        "findings": findings,
        "packages": pack({}) if what.status == "error" else _packages(night // 90, *what.packages.items()),
        "trace": pack_trace(trace, findings),
    }


@cache
def _packages(season: int, *versions: tuple[str, str]) -> bytes:
    return pack(
        {f"package-{number}": "1.0" for number in range(60)} | {"torch": f"2.{10 + season}.0", **dict(versions)}
    )
