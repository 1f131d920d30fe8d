"""Reads the rows of stages. Any of them may be damaged, which must cost that row and no more."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import ColumnElement, Connection, Executable, Row, select

from farm.history.database import is_damage
from farm.history.records import Damaged, Provenance, StoredStage, unpack_findings, unpack_packages, unpack_trace
from farm.history.run_rows import REASON
from farm.history.tables import runs, stages
from farm.model.context import Trace
from farm.model.verdict import Finding

_STORED_STAGE = TypeAdapter(StoredStage)
_LAST_TIME = 1e11


def is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < _LAST_TIME


@dataclass
class Contents:
    """What a row holds in packed form. A part that is damaged is None."""

    trace: Trace | None = None
    findings: list[Finding] | None = None


class RowReader:
    def __init__(self, connection: Connection, notices: list[str]) -> None:
        self.connection, self._notices = connection, notices

    def note(self, row: Any, part: str, outcome: str = "so it is left out") -> None:
        """`row` has the run, job and stage, or is None if not even those can be read."""
        whose = f"run {row.run} of {row.job} / {row.stage}" if row else "a run"
        if (notice := f"{whose} has {part} in the history, {outcome}") not in self._notices:
            self._notices.append(notice)

    def attempt(self, query: Executable) -> list[Any] | None:
        """The query's rows, or None if it met damage."""
        try:
            return list(self.connection.execute(query))
        except Exception as error:
            if not is_damage(error):
                raise
            return None

    def rows(self, ids: Collection[int], *names: str) -> dict[int, Row[Any]]:
        """These columns of each row that can be read, with the run, job and stage that name it."""
        query = select(*(stages.c[name] for name in ("id", "run", "job", "stage", *names)))
        found = self.attempt(query.where(stages.c.id.in_(ids)))
        if found is None:
            found = [row for each in ids for row in self.attempt(query.where(stages.c.id == each)) or ()]
        return {row.id: row for row in found}

    def row(self, row_id: int, *names: str) -> Row[Any] | None:
        return self.rows([row_id], *names).get(row_id)

    def contents(self, row_id: int) -> Contents:
        contents, copy = Contents(), None
        with_trace = self.row(row_id, "trace")
        try:
            if with_trace is None:
                raise Damaged
            contents.trace, copy = unpack_trace(with_trace.trace, str(with_trace.run))
        except Damaged:
            self.note(with_trace or self.row(row_id), "damaged curves")
        row = self.row(row_id, "findings")
        written = row.findings if row else None
        try:
            contents.findings = unpack_findings(copy or written)
        except Damaged:
            self.note(row, "damaged findings", "so they are left out")
        if copy and copy != written:
            self.note(row, "damaged findings", "so their copy is used")
        return contents

    def started(self, run: str) -> float | None:
        found = self.attempt(select(runs.c.started).where(runs.c.id == run))
        return found[0].started if found and is_time(found[0].started) else None

    def provenance(self, row_id: int) -> Provenance:
        row = self.row(row_id, "packages")
        found = Provenance(run=str(row.run) if row else "")
        for code in self.attempt(select(runs.c.git_commit, runs.c.dirty).where(runs.c.id == found.run)) or ():
            commit = code.git_commit if isinstance(code.git_commit, str) else None
            found = replace(found, commit=commit, dirty=bool(code.dirty))
        try:
            return replace(found, packages=unpack_packages(row.packages if row else None))
        except Damaged:
            self.note(row, "a damaged list of packages", "so changes to them are not known")
            return found

    def stored(self, where: ColumnElement[bool]) -> dict[int, StoredStage]:
        """The stages by their rows' ids, in the order in which they were stored."""
        names = ("id", "run", "suite", "job", "stage", "status", "trusted", "seconds", "last_step", "final_loss")
        columns = [*(stages.c[name] for name in names), runs.c.started, runs.c.git_commit.label("commit"), REASON]
        query = select(*columns, stages.c.accepted.is_not(None).label("accepted")).outerjoin_from(stages, runs)
        rows: list[Any] | None = self.attempt(query.where(where).order_by(stages.c.id))
        if rows is None:
            ids = sorted(self.connection.scalars(select(stages.c.id).where(where)))
            rows = [next(iter(self.attempt(query.where(stages.c.id == each)) or ()), None) for each in ids]
        found = {}
        for row in rows:
            if stage := row and _as_stage(row):
                found[row.id] = stage
            else:
                self.note(row, "a damaged row")
        return found


def _as_stage(row: Row[Any]) -> StoredStage | None:
    try:
        stage = _STORED_STAGE.validate_python(row._asdict())
    except ValidationError:
        return None
    return stage if is_time(stage.started) and is_time(stage.seconds) and math.isfinite(stage.final_loss or 0) else None
