"""Adds exported runs to a store, each in its place in time."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, and_, delete, insert, or_, select, text, update

from farm.history.baseline_file import ExportedStage
from farm.history.baselines import TRUSTED, named
from farm.history.records import StageKey, pack, pack_trace
from farm.history.summary_rows import insert_stage
from farm.history.tables import runs, series, stages, summaries
from farm.model.result import StageResult
from farm.model.verdict import worst

_IMPORT_LOCK = 0x6661726E


@dataclass
class Imported:
    """Counts of stages' runs."""

    added: int = 0
    known: int = 0
    accepted: int = 0
    """Those of `known` that have been accepted since they were stored here."""


def import_stages(connection: Connection, exported: Sequence[ExportedStage]) -> Imported:
    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _IMPORT_LOCK})
    _add_runs(connection, exported)
    done, baselines = Imported(), defaultdict(list)
    for stage in exported:
        baselines[stage.baseline].append(stage)
    for digest, own in baselines.items():
        known = set(connection.scalars(select(stages.c.run).where(stages.c.baseline == digest)))
        new = [stage for stage in own if stage.run not in known]
        done.added, done.known = done.added + len(new), done.known + len(own) - len(new)
        for stage in (each for each in own if each.run in known and each.accepted):
            # A run that has been distrusted here stays so.
            where = stages.c.baseline == digest, stages.c.run == stage.run, TRUSTED, stages.c.accepted.is_(None)
            done.accepted += connection.execute(update(stages).where(*where), {"accepted": stage.accepted}).rowcount
        if new:
            _add_in_order(connection, new)
    return done


def _add_runs(connection: Connection, exported: Sequence[ExportedStage]) -> None:
    by_run = defaultdict(list)
    for stage in exported:
        by_run[stage.run].append(stage)
    for run, own in by_run.items():
        if connection.scalar(select(runs.c.id).where(runs.c.id == run)) is None:
            row = own[0].model_dump(include={"suite", "started", "ended", "dirty"})
            status = worst(stage.status for stage in own)
            connection.execute(insert(runs), row | {"id": run, "status": status, "git_commit": own[0].commit})


def _add_in_order(connection: Connection, new: list[ExportedStage]) -> None:
    """A baseline goes by the order of the rows, so the stage's later runs are moved behind those that are added."""
    first = new[0]
    same = or_(stages.c.baseline == first.baseline, and_(*named(first.suite, first.job, first.stage)))
    query = select(stages.c.id, runs.c.started).join_from(stages, runs).where(same).order_by(stages.c.id.desc())
    later = list(connection.execute(query))
    while later and later[-1].started <= first.started:
        later.pop()
    for stage in new:
        while later and later[-1].started <= stage.started:
            _move_to_end(connection, later.pop().id)
        _add(connection, stage)
    while later:
        _move_to_end(connection, later.pop().id)


def _move_to_end(connection: Connection, row_id: int) -> None:
    row = connection.execute(select(stages).where(stages.c.id == row_id)).one()._asdict()
    del row["id"]
    new_id = (connection.execute(insert(stages), row).inserted_primary_key or [None])[0]
    for table in (summaries, series):
        connection.execute(update(table).where(table.c.stage_id == row_id).values(stage_id=new_id))
    connection.execute(delete(stages).where(stages.c.id == row_id))


def _add(connection: Connection, stage: ExportedStage) -> None:
    names = stage.model_dump(include={"suite", "job", "stage", "hardware", "processes", "gpus", "seed"})
    findings = json.dumps([asdict(finding) for finding in stage.findings])
    row = stage.model_dump(include={"run", "suite", "job", "stage", "baseline", "status", "accepted", "seconds"})
    row |= {
        "identity": StageKey(**names, run=stage.command).identity,
        "trusted": True,
        "last_step": stage.last_step,
        "final_loss": stage.trace.loss.values[-1] if stage.trace.loss else None,
        "findings": findings,
        "packages": pack(stage.packages),
        "trace": pack_trace(stage.trace, findings),
    }
    insert_stage(connection, row, StageResult(name=stage.stage, gpus=stage.gpus, findings=stage.findings), stage.trace)
