"""Reads the trusted runs that make today's baselines, with nothing in them that must stay on this machine."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from sqlalchemy import select

from farm.history.baseline_file import ExportedStage
from farm.history.baselines import TRUSTED, BaselineReader, ids_of
from farm.history.records import StageKey
from farm.history.rows import RowReader
from farm.history.tables import runs, stages
from farm.judging.causes.assembly import FACT as RECORD
from farm.model.context import MIN_RUNS, RECENT_RUNS, Trace
from farm.model.verdict import Finding
from farm.util.masking import KNOWN, Masker
from farm.util.private_text import hide_text, hide_value, likely_secrets, stand_in

_COLUMNS = ("suite", "baseline", "identity", "status", "accepted", "seconds", "last_step")
_ACCEPTED = "a finding that was accepted in the history from which this run was exported"


@dataclass(frozen=True, kw_only=True)
class _StoredKey(StageKey):
    """A stored command may be masked, so its key's digest cannot be computed again."""

    stored_digest: str

    @property
    def digest(self) -> str:
        return self.stored_digest


def exported_stages(reader: RowReader, suite: str | None, notices: list[str]) -> Iterator[ExportedStage]:
    secrets = Masker(KNOWN.secrets | likely_secrets(os.environ))
    hide = cache(lambda text: hide_text(secrets.text(text)))
    query = select(stages.c.baseline).where(TRUSTED, *([] if suite is None else [stages.c.suite == suite]))
    for digest in sorted(map(str, reader.connection.scalars(query.distinct()))):
        found: list[ExportedStage] = []
        for row_id, must_be_whole in _rows_in_use(reader, digest, notices):
            # A record is most of a run's size, and only the latest few are compared with.
            with_record = sum(RECORD in each.trace.facts for each in found) < MIN_RUNS
            if stage := _export(reader, row_id, with_record, hide):
                found.append(stage)
            elif must_be_whole:
                # Without the acceptance, the runs before it would pass for today's normal.
                break
        yield from reversed(found)


def _rows_in_use(reader: RowReader, digest: str, notices: list[str]) -> list[tuple[int, bool]]:
    """The rows that a run would be judged against, newest first, each with whether it is an acceptance."""
    same = [stages.c.baseline == digest, TRUSTED]
    latest = reader.rows(ids_of(reader.connection, same, RECENT_RUNS), "suite")
    if not latest:
        return []
    row = latest[max(latest)]
    names = {"suite": row.suite, "job": row.job, "stage": row.stage}
    key = _StoredKey(**names, hardware="", run="", processes=0, gpus=0, stored_digest=digest)
    lookup = BaselineReader(reader.connection, key).look_up()
    notices += [notice for notice in lookup.notices if notice not in notices]
    used = {trace.run for trace in (*lookup.baseline.recent, *lookup.baseline.anchor, *lookup.baseline.earlier)}
    ids = set(ids_of(reader.connection, [*same, stages.c.run.in_(used)], 1 << 30))
    accepted = set(ids_of(reader.connection, [*same, stages.c.accepted.is_not(None)], 1 << 30))
    return [(each, each in accepted) for each in sorted(ids | accepted, reverse=True) if ids and each >= min(ids)]


def _export(reader: RowReader, row_id: int, with_record: bool, hide: Callable[[str], str]) -> ExportedStage | None:
    row, contents, code = reader.row(row_id, *_COLUMNS), reader.contents(row_id), reader.provenance(row_id)
    if row is None or contents.trace is None:
        return None
    run = reader.connection.execute(select(runs.c.started, runs.c.ended).where(runs.c.id == row.run)).first()
    try:
        key = json.loads(row.identity)
        return ExportedStage(
            **{name: getattr(row, name) for name in ("run", "baseline", "status", "accepted", "seconds", "last_step")},
            **hide_value({name: getattr(row, name) for name in ("suite", "job", "stage")}, hide),
            **{name: key.get(name) for name in ("processes", "gpus", "seed")},
            **(run._asdict() if run else {}),
            commit=code.commit,
            dirty=code.dirty,
            hardware=hide(key["hardware"]),
            command=stand_in(key["run"]),
            findings=[_bare(finding, hide) for finding in contents.findings or ()],
            packages={hide(name): hide(version) for name, version in code.packages.items()},
            trace=_hidden(contents.trace, with_record, hide),
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        reader.note(row, "a damaged row")
        return None


def _bare(finding: Finding, hide: Callable[[str], str]) -> Finding:
    """Only what a waiver is made of. Messages, logs and causes quote the job's own output and code."""
    values = {name: hide_value(getattr(finding, name), hide) for name in ("check", "series", "observed", "expected")}
    return Finding(code=finding.code, step=finding.step, message=_ACCEPTED, **values)


def _hidden(trace: Trace, with_record: bool, hide: Callable[[str], str]) -> Trace:
    facts = hide_value({name: fact for name, fact in trace.facts.items() if with_record or name != RECORD}, hide)
    # Any word of a command line may be a secret.
    facts.get(RECORD, {}).get("environment", {}).pop("the command", None)
    curves = {hide(name): curve for name, curve in trace.curves.items()}
    return replace(trace, curves=curves, leads=hide_value(trace.leads, hide), facts=facts)
