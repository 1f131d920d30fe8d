"""A series' finite values by step, in bounded memory."""

from collections.abc import Sequence

from farm.model.curve import Curve

MAX_POINTS = 4096
KEPT_STEPS = 128
_STRIDES_IN_A_STRETCH = 16


class CurveRecorder:
    """Beyond MAX_POINTS it keeps the first point of every `stride` steps, so equal runs keep the same steps.

    It also keeps the last point, and KEPT_STEPS steps after the start and after each step where a later stage resumes.
    """

    def __init__(self, resume_steps: Sequence[int] = ()) -> None:
        self.curve = Curve()
        self._resume_steps = resume_steps[: MAX_POINTS // KEPT_STEPS // 4]
        self._stride = self._copies = 1
        self._last_is_temporary = False
        """True if the last point is there only until a later one arrives."""
        self._dropped: dict[int, list[tuple[int, float]]] = {}

    def extremes(self) -> list[tuple[int, float]]:
        """The lowest and highest dropped point of each stretch of steps, so that charts can still show spikes."""
        return [point for pair in self._dropped.values() for point in pair]

    def _drop(self, step: int, value: float) -> None:
        pair = self._dropped.setdefault(step // (self._stride * _STRIDES_IN_A_STRETCH), [(step, value)] * 2)
        if value < pair[0][1]:
            pair[0] = step, value
        elif value > pair[1][1]:
            pair[1] = step, value

    def add(self, step: int, value: float) -> None:
        curve = self.curve
        steps = curve.steps
        if not steps or step > steps[-1]:
            self._append(step, value)
        elif step == steps[-1]:
            self._copies += 1
            curve.repeats = True
            curve.values[-1] += (value - curve.values[-1]) / self._copies

    def _append(self, step: int, value: float) -> None:
        steps, values, self._copies = self.curve.steps, self.curve.values, 1
        if self._last_is_temporary:
            self._drop(steps.pop(), values.pop())
        steps.append(step)
        values.append(value)
        while len(steps) > MAX_POINTS:
            self._thin()
        self._last_is_temporary = self._stride > 1 and not self._keeps(step, steps[-2])

    def _keeps(self, step: int, previous: int) -> bool:
        if step // self._stride != previous // self._stride or step <= self.curve.steps[0] + KEPT_STEPS:
            return True
        return any(start <= step <= start + KEPT_STEPS for start in self._resume_steps)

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
