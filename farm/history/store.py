"""Reads and writes runs. Each write is one transaction."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Row, Text, cast, func, select, true, update

from farm.history import backfill, run_rows
from farm.history.baseline_file import ExportedStage
from farm.history.baselines import TRUSTED, BaselineReader, ids_of, named
from farm.history.curves import read_curves
from farm.history.database import Database
from farm.history.exporting import exported_stages
from farm.history.importing import Imported, import_stages
from farm.history.private_copy import private_copy
from farm.history.records import (
    Acceptance,
    BaselineLookup,
    Provenance,
    StageKey,
    StoredStage,
    pack,
    pack_trace,
)
from farm.history.rows import RowReader, is_time
from farm.history.summaries import StageSummary, StoredRun, SummaryReader
from farm.history.summary_rows import insert_stage
from farm.history.tables import runs, stages
from farm.judging.waivers import why_unacceptable
from farm.model.context import RECENT_RUNS, Trace
from farm.model.curve import Curve
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Finding, Status
from farm.util.errors import FarmError, InputError, did_you_mean


class History:
    def __init__(self, where: str | None = None, create: bool = True) -> None:
        self._open = ExitStack()
        self._database = self._open.enter_context(closing(Database(where, create)))
        self.name, self.url = self._database.name, self._database.url
        self.notices: list[str] = []
        """What was found damaged, and so left out, in reading anything but a baseline."""
        if self._database.refusal:
            self._read_from_copy(self._database.refusal)
        # Judging can do without the summaries of old runs, and `summaries` tries again.
        with suppress(FarmError):
            if backfill.is_unfinished(self._database):
                backfill.summarise_old_stages(self._database)

    def _read_from_copy(self, refusal: str) -> None:
        self._database = self._open.enter_context(private_copy(self._database, refusal))

    @contextmanager
    def _reading(self, write: bool = False) -> Iterator[RowReader]:
        with self._database.transaction(write) as connection:
            yield RowReader(connection, self.notices)

    def close(self) -> None:
        self._open.close()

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
            ids = connection.scalars(select(runs.c.id).where(run_rows.RUNNING))
            # A damaged id could not be part of a path.
            return [run for run in ids if isinstance(run, str) and run.isprintable()]

    def verdicts(self, run: str) -> dict[tuple[str, str], tuple[Status, int | None, list[Finding]]]:
        """The status, last step and findings of each stage that the run has stored, by job and stage."""
        with self._reading() as reader:
            return {
                (stage.job, stage.stage): (stage.status, stage.last_step, reader.contents(row).findings or [])
                for row, stage in reader.stored(stages.c.run == run).items()
            }

    def record(
        self, run: str, key: StageKey, result: StageResult, trace: Trace, packages: dict[str, str], seconds: float
    ) -> None:
        findings = json.dumps([asdict(finding) for finding in result.findings])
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
            "findings": findings,
            "packages": pack(packages),
            "trace": pack_trace(trace, findings),
        }
        with self._database.transaction(write=True) as connection:
            insert_stage(connection, row, result, trace)

    def look_up_baseline(self, key: StageKey) -> BaselineLookup:
        with self._database.transaction(write=False) as connection:
            return BaselineReader(connection, key).look_up()

    def export_baselines(self, suite: str | None = None) -> list[ExportedStage]:
        with self._reading() as reader:
            return list(exported_stages(reader, suite, self.notices))

    def import_baselines(self, exported: Sequence[ExportedStage]) -> Imported:
        with self._database.transaction(write=True) as connection:
            return import_stages(connection, exported)

    def durations(self, suite: str, names: Sequence[tuple[str, str]]) -> dict[tuple[str, str], float]:
        """How long each job's stage took when it last passed."""
        found = {}
        with self._database.transaction(write=False) as connection:
            if connection.scalar(select(stages.c.id).limit(1)) is None:
                return {}
            for job, stage in names:
                query = select(stages.c.seconds).where(*named(suite, job, stage), stages.c.status == "passed")
                if is_time(seconds := connection.scalar(query.order_by(stages.c.id.desc()).limit(1))):
                    found[job, stage] = seconds or 0.0
        return found

    def recent(
        self,
        count: int,
        suite: str | None = None,
        jobs: Sequence[str] = (),
        before: float | None = None,
        verify: bool = False,
    ) -> list[StoredStage]:
        """The stages of the last `count` runs, oldest first. With `jobs`, only jobs whose name contains one.

        With `verify`, their curves are read too, to leave out those that no baseline could use.
        """
        chosen = select(runs.c.id).where(true() if suite is None else runs.c.suite == suite)
        chosen = chosen.where(true() if before is None else runs.c.started < before)
        with self._reading() as reader:
            ids = list(reader.connection.scalars(chosen.order_by(runs.c.started.desc()).limit(count)))
            found = reader.stored(stages.c.run.in_(ids)).items()
            wanted = [(row, stage) for row, stage in found if not jobs or any(text in stage.job for text in jobs)]
            return [stage for row, stage in wanted if not verify or reader.contents(row).trace]

    def traces(self, suite: str, job: str | None, count: int | None) -> Iterator[tuple[StageSummary, Trace]]:
        """The stages of the suite's last `count` runs with their curves, read one at a time."""
        for rows in self.summaries(suite, job, count):
            yield from ((row, trace) for row in rows if (trace := self.trace(row)))

    def runs(self, suite: str) -> list[StoredRun]:
        """The suite's runs, oldest first."""
        with self._reading() as reader:
            return SummaryReader(reader).runs(suite)

    def summaries(
        self,
        suite: str,
        job: str | None = None,
        last: int | None = None,
        verify: bool = False,
        containing: Sequence[str] = (),
    ) -> Iterator[list[StageSummary]]:
        """For each stage of each job in turn, its rows in the suite's `last` runs, oldest first.

        With `verify`, those whose curves are damaged are left out, which takes longer. With `containing`, only jobs
        whose name contains one of those texts are read.
        """
        try:
            backfill.summarise_old_stages(self._database)
        except FarmError as error:
            self._read_from_copy(str(error))
        with self._reading() as reader:
            names = SummaryReader(reader).stage_names(suite, job)
        names = [name for name in names if not containing or any(text in name[0] for text in containing)]
        packages: dict[str, dict[str, str]] = {}
        for name in names:
            # Each stage has a transaction of its own, so that a slow caller keeps no sweep from writing.
            with self._reading() as reader:
                rows = SummaryReader(reader).of_stage(suite, *name, last, verify, packages)
            if rows:
                yield rows

    def trace(self, stage: StageSummary) -> Trace | None:
        """The stage's whole curves, or None if they are damaged."""
        with self._reading() as reader:
            return reader.contents(stage.id).trace

    def curves(self, ids: Sequence[int]) -> Iterator[tuple[int, dict[str, Curve]]]:
        """The curves of these summaries' stages, by id, without those that are damaged."""
        with self._reading() as reader:
            yield from read_curves(reader, ids)

    def findings(self, stage: StageSummary) -> list[Finding]:
        with self._reading() as reader:
            return reader.contents(stage.id).findings or []

    def jobs(self, suite: str) -> set[str]:
        with self._reading() as reader:
            return {job for job, _ in SummaryReader(reader).stage_names(suite, None)}

    def suites(self) -> list[str]:
        with self._database.transaction(write=False) as connection:
            return sorted(map(str, connection.scalars(select(runs.c.suite).distinct())))

    def judged_against(self, earlier: Sequence[StoredStage]) -> list[str]:
        """The trusted runs that came soon enough after these stages to have had them in their baselines."""
        found: set[str] = set()
        with self._database.transaction(write=False) as connection:
            for stage in earlier:
                later = [*named(stage.suite, stage.job, stage.stage), TRUSTED, runs.c.started > stage.started]
                query = select(runs.c.id).join_from(stages, runs).where(*later).order_by(stages.c.id)
                found.update(map(str, connection.scalars(query.limit(RECENT_RUNS))))
        return sorted(found)

    def stages_of(self, run: str) -> list[StoredStage]:
        with self._reading() as reader:
            return list(reader.stored(stages.c.run == _find_run(reader.connection, run)).values())

    def provenances(self, stage: StoredStage) -> tuple[Provenance, Provenance | None]:
        """The commit and packages of this stage, and of its last trusted run before this one."""
        same = named(stage.suite, stage.job, stage.stage)
        with self._reading() as reader:
            own = max(ids_of(reader.connection, [*same, stages.c.run == stage.run], 1), default=0)
            good = ids_of(reader.connection, [*same, TRUSTED, stages.c.id < own], 1)
            return reader.provenance(own), reader.provenance(good[0]) if good else None

    def with_trusted_runs(self, run: str, job: str, stage: str) -> tuple[Trace | None, list[Trace]]:
        """A stage's trace, and those of the last trusted runs before it, back to an accepted one and oldest first."""
        with self._reading() as reader:
            ids = ids_of(reader.connection, [stages.c.run == run, stages.c.job == job, stages.c.stage == stage], 1)
            if not ids or (own := reader.row(ids[0], "baseline")) is None:
                return None, []
            before = [stages.c.baseline == own.baseline, TRUSTED, stages.c.id < own.id]
            start = max(ids_of(reader.connection, [*before, stages.c.accepted.is_not(None)], 1), default=0)
            earlier = ids_of(reader.connection, [*before, stages.c.id >= start], RECENT_RUNS)
            traces = [reader.contents(each).trace for each in reversed(earlier)]
            return reader.contents(own.id).trace, list(filter(None, traces))

    def accept(self, run: str, jobs: Sequence[str] = ()) -> Acceptance:
        """Accepts these jobs of the run. With none named, it accepts those that regressed, or all if none did."""
        with self._reading(write=True) as reader:
            rows = _rows_of(reader.connection, run, jobs)
            regressed = {row.job for row in rows if row.status == "regressed"}
            done, chosen = Acceptance(), []
            for row in rows:
                contents = reader.contents(row.id)
                findings = contents.findings or []
                refusal = next(filter(None, map(why_unacceptable, findings)), None)
                if not (contents.trace and contents.findings is not None and reader.stored(stages.c.id == row.id)):
                    refusal = "it is damaged in the history, so run it again and accept that run"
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
            reader.connection.execute(update(stages).where(where), {"trusted": True, "accepted": time.time()})
            done.stages = list(reader.stored(where).values())
            return done

    def distrust(self, run: str, jobs: Sequence[str] = ()) -> list[StoredStage]:
        with self._reading(write=True) as reader:
            where = stages.c.id.in_([row.id for row in _rows_of(reader.connection, run, jobs)])
            reader.connection.execute(update(stages).where(where), {"trusted": False, "accepted": None})
            return list(reader.stored(where).values())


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
    query = select(stages.c.id, cast(stages.c.job, Text).label("job"), stages.c.stage, stages.c.status).where(
        stages.c.run == _find_run(connection, run)
    )
    rows: list[Row[Any]] = list(connection.execute(query))
    for job in jobs:
        if not any(job in (row.job, row.job.partition("[")[0]) for row in rows):
            raise InputError(f"run {run} has no job {job!r}{did_you_mean(job, {row.job for row in rows})}")
    return [row for row in rows if not jobs or row.job in jobs or row.job.partition("[")[0] in jobs]
