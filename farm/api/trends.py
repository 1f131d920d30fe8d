"""Reads one series' final values from the history."""

import os
import warnings
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from farm.api.arguments import PathLike
from farm.driver.dead_runs import end_dead_runs
from farm.history import open_history
from farm.model.verdict import Status
from farm.suite.loader import load_plan
from farm.util.advice import rewording_errors
from farm.util.errors import InputError, did_you_mean
from farm.util.text import show_names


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


@rewording_errors("python")
def history(
    suite: PathLike,
    *,
    job: str | None = None,
    series: str = "loss",
    last: int | None = None,
    history: PathLike | None = None,
) -> list[HistoryRow]:
    """Returns a row for each past run of each stage that has ever given `series`, oldest first.

    `suite` is a suite's file or its name. `job` is a job's name, with or without its matrix values. `series` is a
    metric's name, or a kind such as `loss` or `eval_loss`. `last` keeps only that many of the suite's latest runs.
    """
    if last is not None and last < 1:
        raise InputError(f"last must be at least 1, not {last}")
    name = load_plan(Path(suite)).name if os.path.isfile(suite) else os.fspath(suite)
    rows, known = [], set[str]()
    with open_history(None if history is None else os.fspath(history)) as store:
        end_dead_runs(store)
        if name not in (suites := store.suites()):
            raise InputError(f"the history at {store.name} has no suite {name!r}{did_you_mean(name, suites)}")
        for stage, trace in store.traces(name, job, last):
            known.update(trace.curves)
            curve = trace.curves.get(series) or trace.curves.get(trace.leads.get(series, ""))
            began, value = datetime.fromtimestamp(stage.started, timezone.utc), curve.values[-1] if curve else None
            rows.append(
                HistoryRow(stage.run, began, stage.commit, stage.status, value, stage.job, stage.stage, stage.reason)
            )
    for notice in store.notices:
        warnings.warn(notice, stacklevel=2)
    having = {(row.job, row.stage) for row in rows if row.value is not None}
    judged = {(row.job, row.stage) for row in rows if row.status != "error"}
    if judged and not having:
        advice = did_you_mean(series, known) or f"; they gave {show_names(sorted(known), 12) or 'no metrics'}"
        raise InputError(f"none of these runs gave {series!r}{advice}")
    # A stage that has never been judged may well have the series.
    return [row for row in rows if (row.job, row.stage) not in judged - having]
