"""A series' finite values by step, in bounded memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_POINTS = 4096
KEPT_STEPS = 128
_STRIDES_IN_A_STRETCH = 16


@dataclass(slots=True)
class Curve:
    """Steps rise strictly. Points are real values, never averages over steps."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    repeats: bool = False
    """Some step had several values (micro-batches, or ranks on one pipe); the curve holds their mean."""

    def at(self, step: int) -> float | None:
        index = bisect_left(self.steps, step)
        return self.values[index] if index < len(self.steps) and self.steps[index] == step else None

    def sketch(self, points: int = 16) -> list[float]:
        """Evenly spaced values, ending with the last."""
        return self.values[:: -(len(self.values) // points + 1)][::-1]


class CurveRecorder:
    """Past MAX_POINTS it keeps the first point of every `stride` steps, so equal runs keep equal steps.

    The last point stays, and so do the KEPT_STEPS after the start and after each of `marks`, where
    a later stage resumes.
    """

    __slots__ = ("_copies", "_dropped", "_last_is_spare", "_marks", "_stride", "curve")

    def __init__(self, marks: Sequence[int] = ()) -> None:
        self.curve = Curve()
        self._marks = marks[: MAX_POINTS // KEPT_STEPS // 4]
        self._stride = 1
        self._copies = 1
        self._last_is_spare = False
        self._dropped: dict[int, list[tuple[int, float]]] = {}

    def extremes(self) -> list[tuple[int, float]]:
        """Of the points that thinning took, each stretch's lowest and highest: a chart must keep its spikes."""
        return [point for pair in self._dropped.values() for point in pair]

    def _drop(self, step: int, value: float) -> None:
        pair = self._dropped.get(stretch := step // (self._stride * _STRIDES_IN_A_STRETCH))
        if pair is None:
            self._dropped[stretch] = [(step, value), (step, value)]
        elif value < pair[0][1]:
            pair[0] = step, value
        elif value > pair[1][1]:
            pair[1] = step, value

    def add(self, step: int, value: float) -> None:
        steps, values = self.curve.steps, self.curve.values
        if steps and step <= steps[-1]:
            if step == steps[-1]:
                self._copies += 1
                self.curve.repeats = True
                values[-1] += (value - values[-1]) / self._copies
            return
        self._copies = 1
        if self._last_is_spare:
            self._drop(steps[-1], values[-1])
            steps[-1], values[-1] = step, value
        else:
            steps.append(step)
            values.append(value)
        while len(steps) > MAX_POINTS:
            self._thin()
        if self._stride > 1:
            self._last_is_spare = not self._keeps(step, steps[-2])

    def _keeps(self, step: int, previous: int) -> bool:
        if step // self._stride != previous // self._stride or step <= self.curve.steps[0] + KEPT_STEPS:
            return True
        return bool(self._marks) and any(mark <= step <= mark + KEPT_STEPS for mark in self._marks)

    def _thin(self) -> None:
        self._stride *= 2
        steps, values = self.curve.steps, self.curve.values
        last = len(steps) - 1
        kept = [0, *(index for index in range(1, last) if self._keeps(steps[index], steps[index - 1])), last]
        dropped = [(steps[index], values[index]) for index in set(range(last)).difference(kept)]
        dropped, self._dropped = dropped + self.extremes(), {}
        for point in dropped:
            self._drop(*point)
        values[:] = [values[index] for index in kept]
        steps[:] = [steps[index] for index in kept]
