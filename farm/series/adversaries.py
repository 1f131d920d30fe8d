"""Judges a GAN's losses. They need not fall, but they must neither blow up nor die."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from farm.series.family import signs_of
from farm.series.stream import Series
from farm.series.trend import MIN_VALUES
from farm.util.text import show_number

_DEAD_VALUES = 10


class Trouble(NamedTuple):
    series: Series
    message: str
    certain: bool
    """False if healthy GANs pass through this state too."""
    is_dead: bool = False
    """True for a loss that has died, and False for one that has blown up."""


def starting_size(losses: Sequence[Series]) -> float:
    """The largest of the first values. A critic's losses start near 0 and drift, so it is at least 1."""
    return max([1.0, *(abs(value) for series in losses for value in series.curve.values[:3])])


def troubles(losses: Sequence[Series]) -> Iterator[Trouble]:
    """Looks at the whole curves of the discriminator's and the generator's losses."""
    size = starting_size(losses)
    for series in losses:
        yield from _growth(series, size)
        yield from _collapse(series)
    first = losses[0]
    if all(len(set(_last_quarter(series, _DEAD_VALUES))) == 1 for series in losses):
        message = f"{first.name} stays at {show_number(first.curve.values[-1])}; expected a GAN's losses to move"
        yield Trouble(first, message, all(len(set(series.curve.values)) == 1 for series in losses), is_dead=True)


def _last_quarter(series: Series, at_least: int) -> list[float]:
    return series.curve.values[-max(len(series.curve.values) // 4, at_least) :]


def _growth(series: Series, size: float) -> Iterator[Trouble]:
    values = series.curve.values
    end = median(values[-MIN_VALUES:])
    if abs(end) > 20 * size or end > 10 * size:
        # A discriminator can always do as well as a guess, while a healthy generator's loss may climb for a while.
        beaten = "discriminator" in signs_of(series.name) and min(_last_quarter(series, MIN_VALUES)) > 10 * size
        went = f"{series.name} went from {show_number(values[0])} to {show_number(end)} (smoothed)"
        message = f"{went}; expected a GAN's losses to stay near their starting size"
        yield Trouble(series, message, beaten or abs(end) > 100 * size)


def _collapse(series: Series) -> Iterator[Trouble]:
    values, last = series.curve.values, _last_quarter(series, _DEAD_VALUES)
    before = values[: -len(last)]
    # A critic's loss has either sign, and 0 is its goal.
    if before and min(values) >= 0 and max(before) > 0.1 and max(last) < 0.01 * max(before[:3]) + 1e-4:
        since = f"{series.name} has been at most {show_number(max(last))} since step {series.curve.steps[-len(last)]}"
        message = f"{since}; expected it to stay above 0, since one side has won and the other gets no signal"
        yield Trouble(series, message, max(last) < 1e-3, is_dead=True)
