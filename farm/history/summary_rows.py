"""Makes the rows that summarise a stage and its series."""

import hashlib
import zlib
from collections.abc import Mapping
from math import isfinite
from statistics import median
from typing import Any

from sqlalchemy import Connection, insert

from farm.history.tables import series, stages, summaries
from farm.model.context import Trace
from farm.model.result import StageResult

Values = dict[str, Any]
_LAST_STEP = (1 << 63) - 1


def insert_stage(connection: Connection, row: Values, result: StageResult, trace: Trace) -> None:
    """Stores a row of `farm_stages` together with its summaries."""
    inserted: Any = connection.execute(insert(stages), row).inserted_primary_key
    row_id = inserted[0]
    connection.execute(insert(summaries), summary_row(row_id, row, result, trace))
    if rows := series_rows(row_id, trace):
        connection.execute(insert(series), rows)


def series_rows(row_id: int, trace: Trace) -> list[Values]:
    kinds = {name: kind for kind, name in trace.leads.items()}
    found = [(name, curve.summary(kinds.get(name))) for name, curve in trace.curves.items() if curve.values]
    return [
        summary._asdict()
        | {"stage_id": row_id, "number": number, "name": storable(name)}
        | {"last_step": min(max(summary.last_step, -_LAST_STEP), _LAST_STEP)}
        for number, (name, summary) in enumerate(found)
        if all(map(isfinite, summary[3:]))
    ]


def summary_row(row_id: int, row: Mapping[str, Any], result: StageResult, trace: Trace | None) -> Values:
    """`row` is the stage's own. `trace` is None if that is damaged, and the summary then has no checksum."""
    finding, warning = next(iter(result.findings), None), next(iter(result.warnings_to_show), None)
    # All the reasons why a stage was not judged are told together.
    told = result.findings if row.get("status") == "error" else result.findings[:1]
    cause = next(iter(result.causes), None) or (finding and finding.cause)
    texts = {
        "finding_check": finding and finding.check,
        "finding_code": finding and finding.code,
        "finding": "; ".join(each.message for each in told) or result.reason,
        "cause_part": cause and cause.part,
        "cause": cause and ". ".join(filter(None, [cause.message, cause.change])),
        "warning_code": warning and warning.code,
        "warning": warning and warning.message,
        "first_bad": result.first_bad,
    }
    packages = row["packages"]
    return {
        "stage_id": row_id,
        "step_seconds": _step_seconds(trace or Trace()),
        "host_memory": _peak(trace or Trace(), "probe/host_memory"),
        "gpu_memory": _peak(trace or Trace(), "probe/gpu_memory"),
        "gpu_seconds": (result.seconds or row["seconds"]) * result.gpus,
        "gpu_seconds_saved": result.gpu_seconds_saved,
        **{name: storable(str(text)) if text else None for name, text in texts.items()},
        "flaky": result.flaky,
        "packages_digest": hashlib.sha256(packages).hexdigest()[:16] if isinstance(packages, bytes) else None,
        "trace_checksum": zlib.crc32(row["trace"]) if trace else None,
    }


def storable(text: str) -> str:
    """PostgreSQL refuses a NUL, and neither database takes half of a surrogate pair."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")


def _fact(trace: Trace, check: str) -> dict[str, float]:
    """The numbers that the check remembered."""
    fact = trace.facts.get(check)
    items = fact.items() if isinstance(fact, dict) else ()
    return {name: value for name, value in items if isinstance(value, int | float) and isfinite(value)}


def _step_seconds(trace: Trace) -> float | None:
    curve = trace.curves.get("probe/step_time")
    return _fact(trace, "speed").get("steady") or (median(curve.values) if curve else None)


def _peak(trace: Trace, name: str) -> float | None:
    """The `memory` check has the peak of every rank, and the curve only that of the first."""
    peaks = [peak for key, peak in _fact(trace, "memory").items() if key.startswith(name)]
    return max([*peaks, *(trace.curves[name].values if name in trace.curves else ())], default=None)
