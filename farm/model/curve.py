"""The finite values of one series, by step."""

from bisect import bisect_left
from dataclasses import dataclass, field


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

    def sketch(self, points: int = 16) -> list[float]:
        """A few evenly spaced values for a sparkline, ending with the last one."""
        return self.values[:: -(len(self.values) // points + 1)][::-1]
