"""The finite values of one series, by step."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple


class SeriesSummary(NamedTuple):
    """One series of one run in a few numbers. Those of a long series come from the points that its curve kept."""

    kind: str | None
    """The kind that the series was taken for, such as `loss`, if any."""
    points: int
    last_step: int
    first: float
    last: float
    min: float
    max: float
    mean: float
    tail: float
    """The mean of the last quarter of the values. It is steadier than the last, so drift is measured on it."""


@dataclass(slots=True)
class Curve:
    """The steps rise strictly. Each point is a value that was logged, never an average over several steps."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    repeats: bool = False
    """True if some step had several values, from micro-batches or ranks. The curve then holds their mean."""

    def at(self, step: int) -> float | None:
        index = bisect_left(self.steps, step)
        return self.values[index] if index < len(self.steps) and self.steps[index] == step else None

    def summary(self, kind: str | None = None) -> SeriesSummary:
        values = self.values
        ends = values[0], values[-1], min(values), max(values)
        tail = values[-max(len(values) // 4, 1) :]
        return SeriesSummary(kind, len(values), self.steps[-1], *ends, _mean(values), _mean(tail))

    def sketch(self, points: int = 16) -> list[float]:
        """A few evenly spaced values for a sparkline, ending with the last one."""
        return self.values[:: -(len(self.values) // points + 1)][::-1]


def _mean(values: list[float]) -> float:
    """Dividing first keeps huge values from overflowing, and the bounds undo what rounding adds."""
    return min(max(sum(value / len(values) for value in values), min(values)), max(values))
