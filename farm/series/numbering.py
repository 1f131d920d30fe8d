"""How the steps that a script prints relate to its optimizer updates."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from farm.model.curve import Curve


@dataclass(frozen=True)
class Numbering:
    first: int
    last: int
    interval: int
    """The longest gap between two printed steps."""
    first_update: int
    last_update: int

    @classmethod
    def of(cls, printed: Curve, updates: Curve) -> "Numbering":
        # A long curve is thinned after its start.
        interval = max((later - earlier for earlier, later in pairwise(printed.steps[:64])), default=printed.steps[0])
        return cls(printed.steps[0], printed.steps[-1], max(interval, 1), updates.steps[0], updates.steps[-1])

    @property
    def counts_updates(self) -> bool:
        return -1 <= self.last_update - self.last <= self.interval

    @property
    def per_update(self) -> float:
        return self.last / max(self.last_update, 1)

    @property
    def offset(self) -> int | None:
        """If every update is printed, its step less its count: -1 for a script that counts from 0."""
        offset = self.last - self.last_update
        is_dense = self.interval == 1 and self.counts_updates and self.first - self.first_update <= offset
        return offset if is_dense else None


def next_step(curve: Curve, after: int) -> int:
    """The first step after the given one that the curve's script prints, or would print if it went on."""
    later = curve.steps[bisect_right(curve.steps, after) :][:1]
    return later[0] if later else after + (curve.steps[-1] - curve.steps[-2] if curve.steps[1:] else 1)


def find_values(curve: Curve, values: Sequence[float], agree: Callable[[float, float], bool]) -> list[int]:
    """Returns each step from which the curve has these values, one after another."""
    starts = range(len(curve.values) - len(values) + 1)
    return [curve.steps[at] for at in starts if all(map(agree, values, curve.values[at : at + len(values)]))]
