"""Lays charts out as coordinates, for the report's inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.model.result import RunResult

WIDTH, HEIGHT = 560, 200
LEFT, RIGHT, TOP, BOTTOM = 58, 548, 16, 176
_HUGE = 1e300


@dataclass
class Drawing:
    name: str
    lines: dict[str, str]
    band: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]] = field(default_factory=list)
    dots: list[tuple[float, float]] = field(default_factory=list)


class Scale:
    def __init__(self, values: Iterable[float], start: float, end: float) -> None:
        known = [max(-_HUGE, min(value, _HUGE)) for value in values]
        self._low, self._high = min(known), max(known)
        if self._high - self._low <= 1e-9 * abs(self._high):
            margin = abs(self._high) * 0.05 or 1
            self._low, self._high = self._low - margin, self._high + margin
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (max(self._low, min(value, self._high)) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self, least: float = 1e-300) -> list[tuple[float, str]]:
        rough = max((self._high - self._low) / 5, least)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        numbers = range(math.ceil(self._low / gap), math.floor(self._high / gap) + 1)
        return [(self(number * gap), f"{number * gap:.6g}") for number in numbers]


def draw(name: str, chart: dict[str, Any], marks: Sequence[tuple[int, str]], as_gap: bool = False) -> Drawing | None:
    """With `as_gap`, it draws the percentage from the expected value, which makes a small shift visible."""
    band = chart["band"] or {"steps": [], "low": [], "high": []}
    lines = {key: chart[key] for key in ("earlier", "original", "points") if chart[key]}
    edges = [list(zip(band["steps"], band[edge], strict=True)) for edge in ("low", "high")]
    if as_gap:
        centre = chart["original"] or [(low[0], (low[1] + high[1]) / 2) for low, high in zip(*edges, strict=True)]
        lines, edges = {"points": _gaps(chart["points"], centre)}, [_gaps(edge, centre) for edge in edges]
        name += f": % from the {'original' if chart['original'] else 'baseline'}"
    if not lines.get("points"):
        return None
    everything = [point for points in (*lines.values(), *edges) for point in points]
    x = Scale([*(step for step, _ in everything), *(step for step, _ in marks)], LEFT, RIGHT)
    y = Scale([*(value for _, value in everything), *[0.0] * as_gap], BOTTOM, TOP)

    def path(points: Iterable[Sequence[float]]) -> str:
        return " ".join(f"{x(step):g},{y(value):g}" for step, value in points)

    return Drawing(
        name=name,
        lines={key: path(points) for key, points in lines.items()},
        band=path([*edges[0], *reversed(edges[1])]),
        x_ticks=x.ticks(least=1),
        y_ticks=y.ticks(),
        marks=[(x(step), label) for step, label in marks],
        dots=[(x(step), y(value)) for step, value in lines["points"]] if len(lines["points"]) < 12 else [],
    )


def _gaps(points: Sequence[Sequence[float]], centre: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    expected = {step: value for step, value in centre if value}
    return [(step, 100 * (value - expected[step]) / abs(expected[step])) for step, value in points if step in expected]


@dataclass
class Bar:
    left: float
    width: float
    label: str
    status: str


def timeline(result: RunResult, now: float) -> dict[str, list[Bar]]:
    """One lane for each GPU, and as many as the stages without a GPU need. Positions are percentages of the run."""
    span = max(now - result.started, 1e-3)
    jobs = result.own_jobs().values()
    attempts = [(each, job, stage) for job in jobs for stage in job.stages for each in stage.attempt_log]
    lanes: dict[str, list[Bar]] = {}
    for attempt, job, stage in sorted(attempts, key=lambda each: each[0].started):
        left, seconds = 100 * (attempt.started - result.started) / span, (attempt.ended or now) - attempt.started
        bar = Bar(left, 100 * seconds / span, f"{job.name} / {stage.name}", attempt.status)
        for node, devices in zip(attempt.nodes, attempt.devices, strict=True):
            for place in [f"{node} GPU {device}" for device in devices] or [f"{node} CPU"]:
                lane = place
                while lanes.get(lane) and lanes[lane][-1].left + lanes[lane][-1].width > left + 0.01:
                    lane += " "
                lanes.setdefault(lane, []).append(bar)
    return dict(sorted(lanes.items(), key=lambda lane: (" CPU" in lane[0], lane[0])))
