"""How finely a series was printed."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from math import floor, log10

_SAMPLE = 64


class Precision:
    """Two logs of nearly the same value may differ by one in their last digit."""

    def __init__(self, values: Sequence[float]) -> None:
        sample = [
            Decimal(repr(value)).normalize().as_tuple() for value in values[:: len(values) // _SAMPLE + 1] if value
        ]
        self._digits = max((len(each.digits) for each in sample), default=17)
        self._finest = 10.0 ** max(min((int(each.exponent) for each in sample), default=-300), -300)

    def last_digit(self, value: float) -> float:
        """What one in the last digit is worth at `value`. At most 1% of it: round numbers prove no rounding."""
        if not value:
            return 0.0
        return min(max(self._finest, 10.0 ** (floor(log10(abs(value))) - self._digits + 1)), abs(value) / 100)
