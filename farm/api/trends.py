"""Reads one series' summaries from the history."""

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.api.arguments import PathLike
from farm.driver.dead_runs import end_dead_runs
from farm.history import open_history
from farm.model.context import COSTS
from farm.model.verdict import Status
from farm.suite.loader import load_plan
from farm.util.advice import rewording_errors
from farm.util.csv_text import as_csv
from farm.util.errors import InputError, did_you_mean
from farm.util.text import show_names

if TYPE_CHECKING:
    from farm.history.summaries import StageSummary


@dataclass(frozen=True)
class HistoryRow:
    """One stage of one past run."""

    run: str
    time: datetime
    """When the run began, in UTC."""
    commit: str | None
    status: Status
    value: float | None
    """The last finite value of the series, or None if this run did not give it."""
    job: str
    stage: str
    reason: str = ""
    """For an `error`, why the farm could not judge it."""
    suite: str = ""
    trusted: bool = False
    accepted: bool = False
    series: str | None = None
    """The name that the series had in this run. It and the fields below are None if the run did not give it."""
    points: int | None = None
    last_step: int | None = None
    first: float | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    tail: float | None = None
    """The mean of the last quarter of the values, on which drift is measured."""


class HistoryRows(list[HistoryRow]):
    """A list that can also write itself as `farm history --series` does. Times are in ISO 8601."""

    def to_csv(self) -> str:
        return as_csv([each.name for each in fields(HistoryRow)], self._records())

    def to_json(self) -> str:
        return json.dumps(self._records(), indent=1)

    def _records(self) -> list[dict[str, Any]]:
        return [vars(row) | {"time": row.time.isoformat(timespec="seconds")} for row in self]


@rewording_errors("python")
def history(
    suite: PathLike,
    *,
    job: str | None = None,
    series: str = "loss",
    last: int | None = None,
    history: PathLike | None = None,
) -> HistoryRows:
    """Returns a row for each past run of each stage that has ever given `series`, oldest first.

    `suite` is a suite's file or its name. `job` is a job's name, with or without its matrix values. `series` is a
    metric's name, a kind such as `loss` or `eval_loss`, or one of `step_seconds`, `host_memory` and `gpu_memory`.
    `last` keeps only that many of the suite's latest runs.
    """
    if last is not None and last < 1:
        raise InputError(f"last must be at least 1, not {last}")
    name = load_plan(Path(suite)).name if os.path.isfile(suite) else os.fspath(suite)
    with open_history(None if history is None else os.fspath(history)) as store:
        end_dead_runs(store)
        if name not in (suites := store.suites()):
            raise InputError(f"the history at {store.name} has no suite {name!r}{did_you_mean(name, suites)}")
        try:
            return series_rows(store.summaries(name, job, last, verify=True), series)
        finally:
            for notice in store.notices:
                warnings.warn(notice, stacklevel=2)


def series_rows(stages: "Iterable[list[StageSummary]]", series: str) -> HistoryRows:
    rows, known, judged = list[tuple[float, int, HistoryRow]](), set[str](), False
    for summaries in stages:
        own = [(each.started, each.id, _row(each, series)) for each in summaries]
        known.update(*(each.series for each in summaries))
        was_judged = any(each.status != "error" for each in summaries)
        judged |= was_judged
        # A stage that has never been judged may well have the series.
        if not was_judged or any(row.value is not None for _, _, row in own):
            rows += own
    if judged and all(row.value is None for _, _, row in rows):
        advice = did_you_mean(series, known) or f"; they gave {show_names(sorted(known), 12) or 'no metrics'}"
        raise InputError(f"none of these runs gave {series!r}{advice}")
    return HistoryRows(row for _, _, row in sorted(rows))


def _row(stage: "StageSummary", series: str) -> HistoryRow:
    values: dict[str, Any] = {"value": None}
    if found := stage.find(series):
        values = found._asdict() | {"series": next(name for name, each in stage.series.items() if each is found)}
        values["value"] = values.pop("last")
        del values["kind"]
    elif series in COSTS and (cost := getattr(stage, series)) is not None:
        values = {"value": cost, "series": series}
    values |= {name: getattr(stage, name) for name in ("run", "commit", "status", "job", "stage", "suite")}
    reason = stage.finding or "" if stage.status == "error" else ""
    time = datetime.fromtimestamp(stage.started, timezone.utc)
    return HistoryRow(time=time, reason=reason, trusted=stage.trusted, accepted=stage.accepted, **values)
