"""Reads and writes runs. Each write is one transaction."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, Row, Select, func, insert, select, true, update

from farm.history import run_rows
from farm.history.database import Database
from farm.history.records import (
    Acceptance,
    BaselineLookup,
    Provenance,
    StageKey,
    StoredStage,
    pack,
    unpack_packages,
    unpack_trace,
)
from farm.history.tables import runs, stages
from farm.judging.waivers import FACT, needs_waiver, waiver_for, why_unacceptable
from farm.model.context import MIN_RUNS, RECENT_RUNS, Baseline, Trace, Waiver
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Finding, Status
from farm.util.errors import InputError, did_you_mean

_TRUSTED = stages.c.trusted == true()


class History:
    def __init__(self, where: str | None = None, create: bool = True) -> None:
        self._database = Database(where, create)
        self.name, self.url = self._database.name, self._database.url

    def close(self) -> None:
        self._database.close()

    def start_run(self, result: RunResult) -> None:
        with self._database.transaction(write=True) as connection:
            run_rows.start(connection, result)

    def keep_alive(self, run: str) -> None:
        with self._database.transaction(write=True) as connection:
            run_rows.keep_alive(connection, run)

    def finish_run(self, result: RunResult) -> None:
        """Stores the run's status, and its `error` stages."""
        with self._database.transaction(write=True) as connection:
            run_rows.finish(connection, result)

    def running(self) -> list[str]:
        with self._database.transaction(write=False) as connection:
            return list(connection.scalars(select(runs.c.id).where(run_rows.RUNNING)))

    def verdicts(self, run: str) -> dict[tuple[str, str], tuple[Status, int | None, list[Finding]]]:
        """The status, last step and findings of each stage that the run has stored, by job and stage."""
        columns = (stages.c[name] for name in ("job", "stage", "status", "last_step", "findings"))
        with self._database.transaction(write=False) as connection:
            rows = connection.execute(select(*columns).where(stages.c.run == run).order_by(stages.c.id))
            return {(row.job, row.stage): (row.status, row.last_step, _findings(row.findings)) for row in rows}

    def record(
        self, run: str, key: StageKey, result: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        row = {
            "run": run,
            "suite": key.suite,
            "job": key.job,
            "stage": key.stage,
            "baseline": key.digest,
            "identity": key.identity,
            "status": result.status,
            "trusted": result.status == "passed" and not result.flaky and not result.untrusted,
            "seconds": seconds,
            "last_step": result.last_step,
            "final_loss": trace.loss.values[-1] if trace.loss else None,
            "findings": json.dumps([asdict(finding) for finding in result.findings]),
            "packages": pack(packages),
            "trace": pack(trace),
        }
        with self._database.transaction(write=True) as connection:
            connection.execute(insert(stages), row)

    def look_up_baseline(self, key: StageKey) -> BaselineLookup:
        same_key = stages.c.baseline == key.digest
        with self._database.transaction(write=False) as connection:
            acceptances = select(stages.c.id).where(same_key, stages.c.accepted.is_not(None))
            accepted = connection.scalar(acceptances.order_by(stages.c.accepted.desc()).limit(1))
            since_acceptance = [same_key, _TRUSTED, stages.c.id >= (accepted or 0)]
            recent = _ids(connection, since_acceptance, RECENT_RUNS)
            if not recent:
                return BaselineLookup(reset=_reset_cause(connection, key))
            anchor = _ids(connection, since_acceptance, MIN_RUNS, newest=False)
            earlier = (
                _runs_before_acceptance(connection, same_key, accepted, sorted(connection.scalars(acceptances)))
                if accepted
                else []
            )
            wanted = select(stages.c.id, stages.c.run, stages.c.trace).where(
                stages.c.id.in_({*recent, *anchor, *earlier})
            )
            traces = {row.id: unpack_trace(row.trace, row.run) for row in connection.execute(wanted)}
            baseline = Baseline(
                recent=[traces[each] for each in recent],
                anchor=[traces[each] for each in anchor],
                accepted=traces.get(accepted),
                earlier=[traces[each] for each in earlier],
                waivers=_waivers(connection, traces[recent[-1]], recent[-1], accepted),
            )
            return BaselineLookup(baseline=baseline, last_good=_provenance(connection, stages.c.id == recent[-1]))

    def durations(self, suite: str, names: Sequence[tuple[str, str]]) -> dict[tuple[str, str], float]:
        """How long each job's stage took when it last passed."""
        found = {}
        with self._database.transaction(write=False) as connection:
            if connection.scalar(select(stages.c.id).limit(1)) is None:
                return {}
            for job, stage in names:
                query = select(stages.c.seconds).where(*_named(suite, job, stage), stages.c.status == "passed")
                if (seconds := connection.scalar(query.order_by(stages.c.id.desc()).limit(1))) is not None:
                    found[job, stage] = seconds
        return found

    def recent(
        self, count: int, suite: str | None = None, jobs: Sequence[str] = (), before: float | None = None
    ) -> list[StoredStage]:
        """The stages of the last `count` runs, oldest first. With `jobs`, only jobs whose name contains one."""
        chosen = select(runs.c.id).where(true() if suite is None else runs.c.suite == suite)
        chosen = chosen.where(true() if before is None else runs.c.started < before)
        with self._database.transaction(write=False) as connection:
            ids = list(connection.scalars(chosen.order_by(runs.c.started.desc()).limit(count)))
            found = _stored(connection, stages.c.run.in_(ids))
        return [stage for stage in found if not jobs or any(text in stage.job for text in jobs)]

    def traces(self, suite: str, job: str | None, count: int | None) -> Iterator[tuple[StoredStage, Trace]]:
        """The stages of the suite's last `count` runs with their curves, oldest first, read one at a time."""
        latest = select(runs.c.id).where(runs.c.suite == suite).order_by(runs.c.started.desc()).limit(count)
        where: ColumnElement[bool] = stages.c.run.in_(latest)
        with self._database.transaction(write=False) as connection:
            names = set(connection.scalars(select(stages.c.job).where(stages.c.suite == suite).distinct()))
            if job is not None:
                chosen = [name for name in names if job in (name, name.partition("[")[0])]
                if not chosen:
                    raise InputError(f"the history of {suite} has no job {job!r}{did_you_mean(job, names)}")
                where &= stages.c.job.in_(chosen)
            query = _stored_columns().add_columns(stages.c.trace).where(where).order_by(runs.c.started, stages.c.id)
            for row in connection.execute(query.execution_options(yield_per=16)):
                fields = row._asdict()
                trace = unpack_trace(fields.pop("trace"), row.run)
                yield StoredStage(**fields), trace

    def suites(self) -> list[str]:
        with self._database.transaction(write=False) as connection:
            return sorted(connection.scalars(select(runs.c.suite).distinct()))

    def judged_against(self, earlier: Sequence[StoredStage]) -> list[str]:
        """The trusted runs that came soon enough after these stages to have had them in their baselines."""
        found: set[str] = set()
        with self._database.transaction(write=False) as connection:
            for stage in earlier:
                later = [*_named(stage.suite, stage.job, stage.stage), _TRUSTED, runs.c.started > stage.started]
                query = select(runs.c.id).join_from(stages, runs).where(*later).order_by(stages.c.id)
                found.update(connection.scalars(query.limit(RECENT_RUNS)))
        return sorted(found)

    def stages_of(self, run: str) -> list[StoredStage]:
        with self._database.transaction(write=False) as connection:
            return _stored(connection, stages.c.run == _find_run(connection, run))

    def provenances(self, stage: StoredStage) -> tuple[Provenance, Provenance | None]:
        """The commit and packages of this stage, and of its last trusted run before this one."""
        named = _named(stage.suite, stage.job, stage.stage)
        with self._database.transaction(write=False) as connection:
            own = connection.scalar(select(stages.c.id).where(*named, stages.c.run == stage.run))
            good = _ids(connection, [*named, _TRUSTED, stages.c.id < own], 1)
            last_good = _provenance(connection, stages.c.id == good[0]) if good else None
            return _provenance(connection, stages.c.id == own), last_good

    def accept(self, run: str, jobs: Sequence[str] = ()) -> Acceptance:
        """Accepts these jobs of the run. With none named, it accepts those that regressed, or all if none did."""
        with self._database.transaction(write=True) as connection:
            rows = _rows_of(connection, run, jobs)
            regressed = {row.job for row in rows if row.status == "regressed"}
            done, chosen = Acceptance(), []
            for row in rows:
                findings = _findings(row.findings)
                refusal = next(filter(None, map(why_unacceptable, findings)), None)
                if row.status == "crashed" or refusal:
                    done.refused.append(
                        f"{row.job} / {row.stage}: {refusal or 'it crashed, and a crash is never waived'}"
                    )
                elif row.status in ("passed", "regressed") and (jobs or not regressed or row.job in regressed):
                    chosen.append(row)
                    done.findings[row.job, row.stage] = findings
            if not chosen or (regressed and not any(row.status == "regressed" for row in chosen)):
                why = "; ".join(done.refused) or "its stages were not judged"
                raise InputError(f"nothing in run {run} can be accepted: {why}")
            where = stages.c.id.in_([row.id for row in chosen])
            connection.execute(update(stages).where(where), {"trusted": True, "accepted": time.time()})
            done.stages = _stored(connection, where)
            return done

    def distrust(self, run: str, jobs: Sequence[str] = ()) -> list[StoredStage]:
        with self._database.transaction(write=True) as connection:
            where = stages.c.id.in_([row.id for row in _rows_of(connection, run, jobs)])
            connection.execute(update(stages).where(where), {"trusted": False, "accepted": None})
            return _stored(connection, where)


def _named(suite: str, job: str, stage: str) -> list[ColumnElement[bool]]:
    return [stages.c.suite == suite, stages.c.job == job, stages.c.stage == stage]


def _ids(connection: Connection, where: list[ColumnElement[bool]], count: int, newest: bool = True) -> list[int]:
    order = stages.c.id.desc() if newest else stages.c.id
    return sorted(connection.scalars(select(stages.c.id).where(*where).order_by(order).limit(count)))


def _runs_before_acceptance(
    connection: Connection, same_key: ColumnElement[bool], accepted: int, acceptances: list[int]
) -> list[int]:
    """The latest trusted runs between two acceptances, if there are enough of them to show how much runs vary."""
    edges = [0, *(mark for mark in acceptances if mark <= accepted)]
    for start, end in reversed(list(pairwise(edges))):
        found = _ids(connection, [same_key, _TRUSTED, stages.c.id >= start, stages.c.id < end], RECENT_RUNS)
        if len(found) >= MIN_RUNS:
            return found
    return []


def _waivers(connection: Connection, latest: Trace, latest_id: int, accepted: int | None) -> list[Waiver]:
    """Those that the latest trusted run needed, and the accepted run's findings if no run has been trusted since."""
    waivers = [Waiver(**fields) for fields in latest.facts.get(FACT, ())]
    began = select(runs.c.started).join_from(stages, runs).where(stages.c.id == latest_id)
    row = connection.execute(
        select(stages.c.run, stages.c.accepted, stages.c.findings).where(stages.c.id == accepted)
    ).first()
    if row and (latest_id == accepted or connection.scalar(began) < row.accepted):
        waivers += [waiver_for(finding, row.run) for finding in _findings(row.findings) if needs_waiver(finding)]
    return waivers


def _findings(stored: str) -> list[Finding]:
    return TypeAdapter(list[Finding]).validate_python(json.loads(stored))


def _reset_cause(connection: Connection, key: StageKey) -> str:
    last = select(stages.c.identity).where(stages.c.job == key.job, stages.c.stage == key.stage, _TRUSTED)
    last = last.order_by(stages.c.id.desc()).limit(1)
    identity = connection.scalar(last.where(stages.c.suite == key.suite)) or connection.scalar(last)
    return key.changes_from(identity) if identity else ""


def _provenance(connection: Connection, where: ColumnElement[bool]) -> Provenance:
    query = select(runs.c.id, runs.c.git_commit, runs.c.dirty, stages.c.packages).join_from(stages, runs).where(where)
    row = connection.execute(query).one()
    return Provenance(run=row.id, commit=row.git_commit, dirty=row.dirty, packages=unpack_packages(row.packages))


def _stored_columns() -> Select[Any]:
    names = ("run", "suite", "job", "stage", "status", "trusted", "seconds", "last_step", "final_loss")
    columns = [*(stages.c[name] for name in names), runs.c.started, runs.c.git_commit.label("commit"), run_rows.REASON]
    return select(*columns, stages.c.accepted.is_not(None).label("accepted")).join_from(stages, runs)


def _stored(connection: Connection, where: ColumnElement[bool]) -> list[StoredStage]:
    query = _stored_columns().where(where).order_by(stages.c.id)
    return [StoredStage(**row._asdict()) for row in connection.execute(query)]


def _find_run(connection: Connection, run: str) -> str:
    """`run` is an id, the start of an id, or `last`."""
    query = select(runs.c.id).order_by(runs.c.started.desc())
    if run != "last":
        query = query.where(func.substr(runs.c.id, 1, len(run)) == run)
    found: list[str] = list(connection.scalars(query.limit(1 if run == "last" else 2)))
    if not found or not run:
        raise InputError(f"the history has no run {run!r}; `farm history` lists them, and --no-record keeps one out")
    if found[1:]:
        raise InputError(f"several runs begin with {run!r}, such as {found[0]} and {found[1]}")
    return found[0]


def _rows_of(connection: Connection, run: str, jobs: Sequence[str]) -> list[Row[Any]]:
    query = select(stages.c.id, stages.c.job, stages.c.stage, stages.c.status, stages.c.findings).where(
        stages.c.run == _find_run(connection, run)
    )
    rows: list[Row[Any]] = list(connection.execute(query))
    for job in jobs:
        if not any(job in (row.job, row.job.partition("[")[0]) for row in rows):
            raise InputError(f"run {run} has no job {job!r}{did_you_mean(job, {row.job for row in rows})}")
    return [row for row in rows if not jobs or row.job in jobs or row.job.partition("[")[0] in jobs]
