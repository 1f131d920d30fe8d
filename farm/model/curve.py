"""The finite values of one series, by step."""

from bisect import bisect_left
from dataclasses import dataclass, field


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
