"""A series' finite values by step, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from farm.model.curve import Curve

MAX_POINTS = 4096
KEPT_STEPS = 128
_STRIDES_IN_A_STRETCH = 16


class CurveRecorder:
    """Past MAX_POINTS it keeps the first point of every `stride` steps, so equal runs keep equal steps.

    The last point stays, and so do the KEPT_STEPS after the start and after each of `marks`, where
    a later stage resumes.
    """

    __slots__ = ("_copies", "_dropped", "_high", "_low", "_marks", "_spare_until", "_stride", "curve")

    def __init__(self, marks: Sequence[int] = ()) -> None:
        self.curve = Curve()
        self._marks = marks[: MAX_POINTS // KEPT_STEPS // 4]
        self._stride = self._copies = 1
        self._spare_until: float = -inf
        """Where the last point will not be kept, the next step that will."""
        self._dropped: dict[int, list[tuple[int, float]]] = {}
        self._low = self._high = 0.0

    def extremes(self) -> list[tuple[int, float]]:
        """Of the points that thinning took, each stretch's lowest and highest: a chart must keep its spikes."""
        return [point for pair in self._dropped.values() for point in pair]

    def _drop(self, step: int, value: float) -> None:
        pair = self._dropped.setdefault(step // (self._stride * _STRIDES_IN_A_STRETCH), [(step, value)] * 2)
        if value < pair[0][1]:
            pair[0] = step, value
        elif value > pair[1][1]:
            pair[1] = step, value
        self._low, self._high = pair[0][1], pair[1][1]

    def add(self, step: int, value: float) -> None:
        curve = self.curve
        steps = curve.steps
        # In a long run, nearly every value ends here.
        if step < self._spare_until and step > steps[-1]:
            steps[-1], curve.values[-1], self._copies = step, value, 1
            if not self._low <= value <= self._high:
                self._drop(step, value)
        elif not steps or step > steps[-1]:
            self._append(step, value)
        elif step == steps[-1]:
            self._copies += 1
            curve.repeats = True
            curve.values[-1] += (value - curve.values[-1]) / self._copies

    def _append(self, step: int, value: float) -> None:
        steps, values, self._copies = self.curve.steps, self.curve.values, 1
        if self._spare_until > -inf:
            del steps[-1], values[-1]
        steps.append(step)
        values.append(value)
        while len(steps) > MAX_POINTS:
            self._thin()
        self._spare_until = -inf
        if self._stride > 1 and not self._keeps(step, steps[-2]):
            self._spare_until = min([step - step % self._stride + self._stride, *(m for m in self._marks if m > step)])
            self._drop(step, value)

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
