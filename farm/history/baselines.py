"""Chooses the stored runs that make a stage's baseline, and passes over those that are damaged."""

from contextlib import suppress
from functools import cache
from itertools import islice, pairwise
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select, true

from farm.history.measurements import add_measurements
from farm.history.records import BaselineLookup, StageKey
from farm.history.rows import RowReader, is_time
from farm.history.tables import stages
from farm.judging.waivers import FACT, needs_waiver, waiver_for
from farm.model.context import MIN_RUNS, RECENT_RUNS, Baseline, Trace, Waiver
from farm.util.masking import MASK

TRUSTED = stages.c.trusted == true()
# No query reads more rows than this, so that a long history does not slow down a run.
_ROWS = 5 * RECENT_RUNS
_COLUMNS = ("baseline", "identity", "status", "trusted", "accepted")


def named(suite: str, job: str, stage: str) -> list[ColumnElement[bool]]:
    return [stages.c.suite == suite, stages.c.job == job, stages.c.stage == stage]


def ids_of(connection: Connection, where: list[ColumnElement[bool]], count: int, newest: bool = True) -> list[int]:
    order = stages.c.id.desc() if newest else stages.c.id
    found = connection.scalars(select(stages.c.id).where(*where).order_by(order).limit(count))
    return sorted({each for each in found if isinstance(each, int)}, reverse=newest)


class BaselineReader:
    """SQLite has no checksums, but an index is a second copy of its columns, so rows and indexes check each other."""

    def __init__(self, connection: Connection, key: StageKey) -> None:
        self._connection, self._key, self._digest, self._identity = connection, key, key.digest, key.identity
        self._same_key = stages.c.baseline == self._digest
        self._found = BaselineLookup()
        self._reader = RowReader(connection, self._found.notices)
        self._contents = cache(self._reader.contents)
        self._trusted: list[int] = []
        self._traces: dict[int, Trace | None] = {}

    def look_up(self) -> BaselineLookup:
        key, found = self._key, self._found
        latest = self._reader.rows(ids_of(self._connection, named(key.suite, key.job, key.stage), _ROWS), *_COLUMNS)
        latest = {row_id: row for row_id, row in latest.items() if self._has_key(row)}
        self._trusted = ids_of(self._connection, [self._same_key, TRUSTED], _ROWS)
        for row in latest.values():
            if row.trusted and row.id not in self._trusted:
                self._reader.note(row, "a damaged row")
        acceptances = self._acceptances(latest)
        # A damaged acceptance still ends the old normal, since judging against that would be a false alarm.
        accepted = max(acceptances, key=lambda each: (acceptances[each], each), default=0)
        recent = self._intact(accepted, RECENT_RUNS)
        last = recent or self._intact(0, 1)
        found.baseline.waivers = self._waivers(last, accepted, acceptances)
        if recent:
            levels = sorted(each for each in acceptances if each <= accepted)
            found.baseline = Baseline(
                recent=list(recent.values()),
                anchor=list(self._intact(accepted, MIN_RUNS, newest=False).values()),
                accepted=self._trace(accepted) if accepted else None,
                earlier=self._before_acceptance(levels, len(recent)),
                waivers=found.baseline.waivers,
            )
            since = [self._same_key, TRUSTED, stages.c.id >= accepted]
            add_measurements(found.baseline, self._reader, since)
            found.last_good = self._reader.provenance(max(recent))
        elif not found.notices:
            found.reset = self._reset_cause()
        return found

    def _has_key(self, row: Row[Any]) -> bool:
        """Either column will do, except that commands which differ only in a secret share an identity."""
        return bool(row.baseline == self._digest or (row.identity == self._identity and MASK not in row.identity))

    def _acceptances(self, latest: dict[int, Row[Any]]) -> dict[int, float]:
        """When each accepted row was accepted. The row's own word counts, and the index's if the row is damaged."""
        query = select(stages.c.id, stages.c.accepted).where(self._same_key, stages.c.accepted.is_not(None))
        times = {row_id: time for row_id, time in self._connection.execute(query) if isinstance(row_id, int)}
        for row in (self._reader.rows(times, *_COLUMNS) | latest).values():
            if row.accepted is None:
                times.pop(row.id, None)
            elif is_time(row.accepted) and row.accepted > 1:
                times[row.id] = row.accepted
        return {row_id: time for row_id, time in times.items() if is_time(time)}

    def _trace(self, row_id: int) -> Trace | None:
        if row_id not in self._traces:
            row = self._reader.row(row_id, *_COLUMNS)
            may_be_trusted = row and (row.status == "passed" or (row.status == "regressed" and row.accepted))
            if row and may_be_trusted and row.trusted and self._has_key(row):
                self._traces[row_id] = self._contents(row_id).trace
            else:
                self._reader.note(row, "a damaged row")
                self._traces[row_id] = None
        return self._traces[row_id]

    def _intact(self, start: int, count: int, newest: bool = True, end: int = 1 << 62) -> dict[int, Trace]:
        """The newest or oldest trusted runs that are whole and whose ids are from `start` up to `end`, oldest first."""
        found = ids_of(
            self._connection, [self._same_key, TRUSTED, stages.c.id >= start, stages.c.id < end], _ROWS, newest
        )
        # One damaged entry puts an index out of order, so that a search for a range may miss or overshoot.
        ids = sorted({each for each in found + self._trusted if start <= each < end}, reverse=newest)
        return dict(sorted(islice(((each, trace) for each in ids if (trace := self._trace(each))), count)))

    def _before_acceptance(self, acceptances: list[int], recent: int) -> list[Trace]:
        """The latest trusted runs between two acceptances, if there are enough of them to show how much runs vary."""
        if recent >= RECENT_RUNS:
            return []
        # Once the recent runs make a baseline, these only fill it up to ten.
        count = RECENT_RUNS if recent < MIN_RUNS else max(RECENT_RUNS - recent, MIN_RUNS)
        for start, end in reversed(list(pairwise([0, *acceptances]))):
            found = self._intact(start, count, end=end)
            if len(found) >= MIN_RUNS:
                return list(found.values())
        return []

    def _waivers(self, last: dict[int, Trace], accepted: int, acceptances: dict[int, float]) -> list[Waiver]:
        """Those that the latest whole trusted run needed, and the findings that have been accepted since it began."""
        latest = max(last, default=0)
        waivers = [Waiver(**fields) for fields in last[latest].facts.get(FACT, ())] if last else []
        since = {each for each in acceptances if latest <= each <= accepted}
        began = self._reader.started(last[latest].run) if last and accepted else None
        if began is not None and began < acceptances[accepted]:
            since.add(accepted)
        for row in self._reader.rows(since).values():
            findings = self._contents(row.id).findings or ()
            waivers += [waiver_for(finding, str(row.run)) for finding in findings if needs_waiver(finding)]
        return waivers

    def _reset_cause(self) -> str:
        key = self._key
        last = ids_of(self._connection, [*named(key.suite, key.job, key.stage), TRUSTED], 1)
        last = last or ids_of(self._connection, [stages.c.job == key.job, stages.c.stage == key.stage, TRUSTED], 1)
        for row in self._reader.rows(last, "identity").values():
            with suppress(ValueError, TypeError, KeyError):
                return key.changes_from(row.identity)
            self._reader.note(row, "a damaged row")
        return ""
