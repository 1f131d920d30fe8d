"""A run's own row from start to end, and the rows of the stages that could not be judged."""

import json
import time
from dataclasses import asdict

from sqlalchemy import Connection, Dialect, Text, TypeDecorator, case, insert, select, type_coerce, update

from farm.history.records import pack
from farm.history.summary_rows import insert_stage
from farm.history.tables import runs, stages, summaries
from farm.model.context import Trace
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Finding

# This is far longer than an outage of the database, or than any difference between two machines' clocks.
SILENT_SECONDS = 24 * 3600
RUNNING = runs.c.status == "running"


class _Messages(TypeDecorator[str]):
    """Reads stored findings as their messages."""

    impl, cache_ok = Text, True

    def process_result_value(self, value: str | None, dialect: Dialect) -> str:
        try:
            return "; ".join(finding["message"] for finding in json.loads(value or "[]"))
        except (ValueError, KeyError, TypeError):
            return "its stored reason is damaged"


REASON = type_coerce(case((stages.c.status == "error", stages.c.findings)), _Messages).label("reason")


def start(connection: Connection, result: RunResult) -> None:
    """While a run is going, its `ended` is the last time that its driver was heard from."""
    now = time.time()
    # When a whole machine is lost, nothing is left to end its run.
    connection.execute(update(runs).where(RUNNING, runs.c.ended < now - SILENT_SECONDS), {"status": "error"})
    row = {"id": result.run, "suite": result.suite, "started": result.started, "ended": now, "status": "running"}
    connection.execute(insert(runs), row | {"git_commit": result.commit, "dirty": result.dirty})


def keep_alive(connection: Connection, run: str) -> None:
    connection.execute(update(runs).where(runs.c.id == run), {"status": "running", "ended": time.time()})


def finish(connection: Connection, result: RunResult) -> None:
    """This may be repeated, and does nothing for a run that this history does not have."""
    ending = {"status": result.status, "ended": result.ended}
    if not connection.execute(update(runs).where(runs.c.id == result.run), ending).rowcount:
        return
    query = select(stages.c.job, stages.c.stage, stages.c.status).where(stages.c.run == result.run)
    stored = {(row.job, row.stage): row.status for row in connection.execute(query.order_by(stages.c.id))}
    for job, stage in result.all_stages():
        known = stored.get((job.name, stage.name))
        # A stage that lacked only a required baseline was judged, and is stored as the start of one.
        seeds = known == "passed" and any(finding.code == "no-baseline" for finding in stage.findings)
        if stage.status == "error" and known != "error" and not (seeds or job.kept_from):
            insert_stage(connection, _error_row(result, job.name, stage), stage, Trace())
        if stage.first_bad:
            # Bisecting comes after the stage is stored.
            own = query.with_only_columns(stages.c.id).where(stages.c.job == job.name, stages.c.stage == stage.name)
            connection.execute(update(summaries).where(summaries.c.stage_id.in_(own)), {"first_bad": stage.first_bad})


def _error_row(result: RunResult, job: str, stage: StageResult) -> dict[str, object]:
    findings = stage.findings or [Finding(check="farm", code="not-judged", message=stage.reason)]
    return {
        "run": result.run,
        "suite": result.suite,
        "job": job,
        "stage": stage.name,
        # It belongs to no baseline, and may never have learned its hardware.
        "baseline": "",
        "identity": "",
        "status": "error",
        "trusted": False,
        "seconds": stage.seconds,
        "last_step": stage.last_step,
        "findings": json.dumps([asdict(finding) for finding in findings]),
        "packages": pack({}),
        "trace": pack(Trace()),
    }
