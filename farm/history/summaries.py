"""Reads many runs at once from their summaries. As with baselines, a damaged row costs that row and no more."""

import zlib
from dataclasses import dataclass, field, fields
from math import isfinite
from typing import Any

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import ColumnElement, Row, Select, select

from farm.history.baselines import named
from farm.history.records import Provenance
from farm.history.rows import RowReader, is_time
from farm.history.tables import runs, series, stages, summaries
from farm.model.curve import SeriesSummary
from farm.model.verdict import Status
from farm.util.errors import InputError, did_you_mean


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    run: str
    started: float
    ended: float | None
    status: Status
    commit: str | None
    dirty: bool


@dataclass(kw_only=True, slots=True)
class StageSummary:
    """One stage of one run. A job that started over may have two for one run, and the later one stands."""

    id: int
    run: str
    suite: str
    job: str
    stage: str
    started: float
    commit: str | None
    dirty: bool
    baseline: str
    """Rows with the same value share a baseline. It changes with the hardware or the command."""
    status: Status
    trusted: bool
    accepted: bool
    flaky: bool
    seconds: float
    last_step: int | None
    step_seconds: float | None
    host_memory: float | None
    """The peak in bytes, as is `gpu_memory`."""
    gpu_memory: float | None
    gpu_seconds: float | None
    gpu_seconds_saved: float | None
    """None if an older farm stored the stage."""
    finding_check: str | None
    finding_code: str | None
    finding: str | None
    """The first finding's message. The cause and the warning are the first ones too."""
    cause_part: str | None
    cause: str | None
    warning_code: str | None
    warning: str | None
    first_bad: str | None
    """The commit that bisecting named."""
    changed_packages: list[str] = field(default_factory=list)
    """How the packages differ from those of the stage's previous run, as in `torch 2.12 -> 2.13`."""
    series: dict[str, SeriesSummary] = field(default_factory=dict)

    def find(self, name: str) -> SeriesSummary | None:
        """The series with this name, or else the one that was taken for this kind, such as `loss`."""
        return self.series.get(name) or next((each for each in self.series.values() if each.kind == name), None)


_RUN, _STAGE = TypeAdapter(StoredRun), TypeAdapter(StageSummary)
_RENAMED = {"commit": runs.c.git_commit, "accepted": stages.c.accepted.is_not(None)}
_SOURCES: dict[str, Any] = {**runs.c, **summaries.c, **stages.c, **_RENAMED}
_NAMES = [*(each.name for each in fields(StageSummary) if each.name in _SOURCES), "packages_digest", "trace_checksum"]
_STAGES = select(*(_SOURCES[name].label(name) for name in _NAMES)).select_from(stages.outerjoin(runs).join(summaries))
_SERIES = select(series.c.stage_id, series.c.name, *(series.c[name] for name in SeriesSummary._fields))
_TYPES = {(str, kind, int, int, *[float] * 6) for kind in (str, type(None))}


class SummaryReader:
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader

    def runs(self, suite: str) -> list[StoredRun]:
        query = select(runs, runs.c.id.label("run"), runs.c.git_commit.label("commit")).where(runs.c.suite == suite)
        found = []
        for row in self._reader.connection.execute(query.order_by(runs.c.started)):
            if (run := _validated(_RUN, row._asdict())) and is_time(run.started):
                found.append(run)
            else:
                self._reader.note(None, "a damaged row")
        return found

    def stage_names(self, suite: str, job: str | None) -> list[tuple[str, str]]:
        """The suite's jobs and stages. `job` is a job's name, with or without its matrix values."""
        query = select(stages.c.job, stages.c.stage).where(stages.c.suite == suite).distinct()
        names = sorted((str(row.job), str(row.stage)) for row in self._reader.connection.execute(query))
        chosen = [name for name in names if job in (None, name[0], name[0].partition("[")[0])]
        if job is not None and not chosen:
            advice = did_you_mean(job, {name for name, _ in names})
            raise InputError(f"the history of {suite} has no job {job!r}{advice}")
        return chosen

    def of_stage(
        self, suite: str, job: str, stage: str, last: int | None, verify: bool, packages: dict[str, dict[str, str]]
    ) -> list[StageSummary]:
        """`packages` keeps each list of packages by its digest, since thousands of stages have the same."""
        where = named(suite, job, stage)
        if last is not None:
            latest = select(runs.c.id).where(runs.c.suite == suite).order_by(runs.c.started.desc()).limit(last)
            where.append(stages.c.run.in_(latest.correlate(None)))
        found, before = [], Provenance()
        for summary, row in self._read(where):
            if verify and not self._is_intact(row):
                self._reader.note(row, "damaged curves")
                continue
            if row.packages_digest not in packages:
                packages[row.packages_digest] = self._reader.provenance(row.id).packages
            if (now := packages[row.packages_digest]) and now is not before.packages:
                summary.changed_packages = Provenance(packages=now).packages_changed_since(before)
                before = Provenance(packages=now)
            found.append(summary)
        return found

    def _read(self, where: list[ColumnElement[bool]]) -> list[tuple[StageSummary, Row[Any]]]:
        found = {}
        for row in self._rows(_STAGES, where):
            summary = _validated(_STAGE, dict(zip(_NAMES, row, strict=True)))
            if summary and is_time(summary.started) and is_time(summary.seconds):
                found[row.id] = summary, row
            else:
                self._reader.note(row, "a damaged row")
        for row_id, *values in self._rows(_SERIES.join_from(series, stages), where):
            if row_id not in found:
                continue
            if tuple(map(type, values)) in _TYPES and all(map(isfinite, values[4:])):
                found[row_id][0].series[values[0]] = SeriesSummary._make(values[1:])
            else:
                self._reader.note(found[row_id][1], "a damaged summary of a series")
        return sorted(found.values(), key=lambda each: (each[0].started, each[0].id))

    def _rows(self, query: Select[Any], where: list[ColumnElement[bool]]) -> list[Any]:
        rows = self._reader.attempt(query.where(*where))
        if rows is None:
            rows = []
            for row_id in self._reader.connection.scalars(select(stages.c.id).where(*where)).all():
                if (own := self._reader.attempt(query.where(stages.c.id == row_id))) is None:
                    self._reader.note(self._reader.row(row_id), "a damaged row")
                rows += own or []
        return rows

    def _is_intact(self, row: Row[Any]) -> bool:
        found = self._reader.row(row.id, "trace")
        return found is not None and isinstance(found.trace, bytes) and zlib.crc32(found.trace) == row.trace_checksum


def _validated(adapter: TypeAdapter[Any], values: dict[str, Any]) -> Any:
    if not all(isfinite(value) for value in values.values() if type(value) is float):
        return None
    try:
        return adapter.validate_python(values)
    except ValidationError:
        return None
