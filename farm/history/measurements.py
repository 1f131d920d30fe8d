"""Reads the numbers in which a baseline's drift is looked for."""

from math import isfinite

from sqlalchemy import ColumnElement, select

from farm.history.rows import RowReader
from farm.history.summary_rows import storable
from farm.history.tables import runs, series, stages, summaries
from farm.model.context import COSTS, DRIFT_RUNS, Baseline, Measurement, Trace
from farm.series.names import Kind, classify, direction
from farm.series.stream import PROBE_PREFIX

_MAX_SERIES = 16
_MAIN_KINDS = ("loss", "eval_loss", "eval", "reward")


def add_measurements(baseline: Baseline, reader: RowReader, trusted: list[ColumnElement[bool]]) -> None:
    """`trusted` chooses the runs. Drift is only a warning, so what is damaged is passed over."""
    ids = select(stages.c.id).where(*trusted).order_by(stages.c.id.desc()).limit(DRIFT_RUNS).correlate(None)
    query = select(stages.c.id, stages.c.run, runs.c.git_commit, *(summaries.c[name] for name in COSTS))
    # An accepted run that regressed was probably stopped part-way.
    query = query.select_from(stages.join(runs).join(summaries)).where(
        stages.c.id.in_(ids), stages.c.status == "passed"
    )
    origins = {}
    for row_id, run, commit, *costs in reader.attempt(query.order_by(stages.c.id)) or ():
        origins[row_id] = origin = str(run), commit if isinstance(commit, str) else None
        for name, value in zip(COSTS, costs, strict=True):
            if isinstance(value, float) and isfinite(value):
                baseline.costs.setdefault(name, []).append(Measurement(*origin, value))
    query = select(series.c.stage_id, series.c.name, series.c.tail, series.c.points, series.c.last_step)
    query = query.where(series.c.stage_id.in_(ids), series.c.name.in_(_followed(baseline.recent[-1])))
    for row_id, name, tail, points, last_step in reader.attempt(query.order_by(series.c.stage_id)) or ():
        if row_id in origins and isinstance(tail, float) and isfinite(tail):
            baseline.trends.setdefault(name, []).append(Measurement(*origins[row_id], tail, (points, last_step)))


def _followed(latest: Trace) -> list[str]:
    """The main series, then other evaluation metrics, and then any that the suite may have given a direction."""
    main = {latest.leads.get(kind) for kind in _MAIN_KINDS}
    unwanted = set(latest.leads.values()) - main
    names = [name for name in latest.curves if name in main or not (name in unwanted or name.startswith(PROBE_PREFIX))]

    def priority(name: str) -> tuple[bool, bool, bool]:
        return name not in main, classify(name)[0] not in (Kind.EVAL, Kind.EVAL_LOSS), direction(name) == "both"

    return list(map(storable, sorted(names, key=priority)[:_MAX_SERIES]))
