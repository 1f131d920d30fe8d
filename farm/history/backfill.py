"""Summarises the stages that an older farm stored.

Each batch is one transaction, and no old row changes. So other sweeps can write meanwhile, and whoever opens the
store after an interruption goes on from the last batch.
"""

import json
from contextlib import suppress

from sqlalchemy import exists, func, select
from sqlalchemy.dialects import postgresql, sqlite

from farm.history.database import Database
from farm.history.rows import RowReader, is_time
from farm.history.summary_rows import Values, series_rows, summary_row
from farm.history.tables import series, stages, summaries
from farm.model.result import StageResult

BATCH = 100
_MISSING = select(stages.c.id).where(~exists().where(summaries.c.stage_id == stages.c.id))


def is_unfinished(database: Database) -> bool:
    """The oldest stage is summarised last. The newest may come from an older farm that was still running."""
    ends = [select(end(stages.c.id)).correlate(None).scalar_subquery() for end in (func.min, func.max)]
    with database.transaction(write=False) as connection:
        return connection.scalar(_MISSING.where(stages.c.id.in_(ends))) is not None


def summarise_old_stages(database: Database) -> None:
    with database.transaction(write=False) as connection:
        missing = sorted((each for each in connection.scalars(_MISSING) if isinstance(each, int)), reverse=True)
    for start in range(0, len(missing), BATCH):
        with database.transaction(write=False) as connection:
            found = [_summarise(RowReader(connection, []), row_id) for row_id in missing[start : start + BATCH]]
        with database.transaction(write=True) as connection:
            # Another process may be doing the same.
            insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
            connection.execute(insert(summaries).on_conflict_do_nothing(), [summary for summary, _ in found])
            if rows := [row for _, rows in found for row in rows]:
                connection.execute(insert(series).on_conflict_do_nothing(), rows)


def _summarise(reader: RowReader, row_id: int) -> tuple[Values, list[Values]]:
    """A damaged stage gets a summary of what can still be read, so that it is not tried again."""
    contents = reader.contents(row_id)
    row: Values = {"status": None, "seconds": None, "identity": None, "packages": None, "trace": None}
    for found in reader.rows([row_id], *row).values() or reader.rows([row_id], "seconds", "identity").values():
        row |= found._asdict()
    row["seconds"] = row["seconds"] if is_time(row["seconds"]) else 0.0
    result = StageResult(name="", findings=contents.findings or [])
    with suppress(ValueError, TypeError, KeyError):
        result.gpus = float(json.loads(row["identity"])["gpus"])
    trace = contents.trace if row["trace"] else None
    summary = summary_row(row_id, row, result, trace) | {"gpu_seconds_saved": None}
    return summary, series_rows(row_id, trace) if trace else []
