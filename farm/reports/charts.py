"""What a report draws of a stage: its curves, thinned, with what each was compared with."""

import json
from collections.abc import Sequence

from farm.model.context import Baseline, Trace
from farm.model.curve import Curve
from farm.model.paths import StageFolder
from farm.model.verdict import Verdict

_POINTS = 400
_MAX_CHARTS = 6


def thin(steps: Sequence[float], values: Sequence[float], points: int = _POINTS) -> list[tuple[float, float]]:
    """Reduces a curve to about `points` points. Each stretch keeps its lowest and highest, so spikes survive."""
    size = -(-len(steps) // (points // 2))
    kept = {0, len(steps) - 1} if steps else set()
    for start in range(0, len(steps), size or 1):
        stretch = range(start, min(start + size, len(steps)))
        kept |= {min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)}
    return [(steps[index], values[index]) for index in sorted(kept)]


def _points(curve: Curve | None, spikes: Sequence[tuple[int, float]] = ()) -> list[tuple[float, float]]:
    if curve is None:
        return []
    merged = sorted({**dict(zip(curve.steps, curve.values, strict=True)), **dict(spikes)}.items())
    return thin([step for step, _ in merged], [value for _, value in merged])


def write_charts(folder: StageFolder, verdict: Verdict, original: Trace | None, baseline: Baseline) -> None:
    """Saves a chart for each series that a finding or a warning names, and for the reward and the loss."""
    trace = verdict.trace
    loss = trace.leads.get("loss") or trace.leads.get("eval_loss") or trace.leads.get("reward")
    named = [each.series for each in verdict.findings + verdict.warnings]
    names = dict.fromkeys(name for name in (*named, verdict.series.get("reward"), loss) if name in trace.curves)
    charts = {}
    for name in list(filter(None, names))[:_MAX_CHARTS]:
        band = next((by_series[name] for by_series in verdict.charts.values() if name in by_series), None)
        charts[name] = {
            "points": _points(trace.curves[name], verdict.extremes.get(name, ())),
            "band": band,
            "original": _points(original.curves.get(name)) if original else [],
            "earlier": _points(baseline.recent[-1].curves.get(name)) if baseline.recent else [],
        }
    if trace.curves:
        folder.charts.write_text(json.dumps(charts))
