"""Packs a stage's curves for the overlay that the page's script draws."""

from array import array
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

from farm.model.curve import Curve

POINTS = 128
# A stage may have a thousand series, and the browser loads those of all its runs at once.
_DETAILED_SERIES, _FEW_POINTS = 12, 16


def pack_curves(runs: Iterable[tuple[int, dict[str, Curve]]], names: list[str]) -> dict[str, Any]:
    """`runs` has each run's place among the stage's runs, and `names` the series in the order of their importance.

    A curve becomes `[name, steps, values, *extremes]`. The first two are indexes, since most runs share their steps.
    The values are float32 in base64, and the extremes are the highest and lowest points if thinning dropped them.
    """
    numbers = {name: number for number, name in enumerate(names)}
    grids: dict[tuple[int, ...], int] = {}

    def pack(number: int, curve: Curve) -> list[Any]:
        steps, values, extremes = curve.steps, curve.values, []
        most = POINTS if number < _DETAILED_SERIES else _FEW_POINTS
        if len(steps) > most:
            # With a power of two, a run that was stopped early keeps the steps that a whole run keeps.
            stride = 1 << ((len(steps) - 1) // most).bit_length()
            ends = {values.index(min(values)), values.index(max(values))} - {len(steps) - 1}
            extremes = [[steps[index], values[index]] for index in ends if index % stride]
            steps, values = [*steps[:-1:stride], steps[-1]], [*values[:-1:stride], values[-1]]
        return [number, grids.setdefault(tuple(steps), len(grids)), b64encode(array("f", values)).decode(), *extremes]

    packed = {
        place: [pack(numbers[name], curve) for name, curve in curves.items() if name in numbers]
        for place, curves in runs
    }
    return {"names": names, "runs": packed, "steps": list(grids)}
