"""How finely a series was printed."""

from collections.abc import Sequence
from decimal import Decimal
from math import floor, log10

_SAMPLE = 64


class Precision:
    """Two logs of nearly the same value may differ by one in their last digit."""

    def __init__(self, values: Sequence[float]) -> None:
        spaced = values[:: len(values) // _SAMPLE + 1]
        sample = [Decimal(repr(value)).normalize().as_tuple() for value in spaced if value]
        self._digits = max((len(each.digits) for each in sample), default=17)
        self._finest = 10.0 ** max(min((int(each.exponent) for each in sample), default=-300), -300)

    def last_digit(self, value: float) -> float:
        """The size of one unit in the last digit, capped at 1% because a round number may not have been rounded."""
        if not value:
            return 0.0
        return min(max(self._finest, 10.0 ** (floor(log10(abs(value))) - self._digits + 1)), abs(value) / 100)
