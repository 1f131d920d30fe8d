"""The loss falls by more than its own noise, and does not diverge."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from math import isfinite, sqrt
from statistics import fmean, median

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.model.context import Context, Ending
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.text import plural, show_number

MIN_VALUES = 5
_MAX_BLOCKS = 200
_LEAST_SHARE = 1e-4
_FAR_FROM_ZERO, _ZEROS_IN_A_ROW = 0.1, 3
_PATIENCE, _LONGEST_PATIENCE = 10, 200


class LossDropSettings(Settings):
    metric: str | None = None
    """The series that must fall. By default, the training loss."""
    sigmas: float = Field(2.5, gt=0)
    """How many standard errors the fall must exceed."""


class LossDrop(Check[LossDropSettings]):
    name = "loss_drop"
    settings_model = LossDropSettings
    needs = ("whole-run", "steps", "loss", "script_metrics")
    order = 60
    looks_for = f"{MIN_VALUES} values of a loss"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        stage = context.stage
        return stage.trains and stage.profile != "rl" and (stage.kind == "train" or context.original is None)

    @classmethod
    def series_named_in(cls, settings: LossDropSettings) -> dict[str, str]:
        return {"loss": settings.metric} if settings.metric else {}

    def follow(self, series: Series) -> Listener | None:
        if not series.leads or series.kind is not Kind.LOSS or self.settings.metric not in (None, series.name):
            return None
        return _Divergence(self, series).add

    def finish(self, ending: Ending) -> None:
        series = self._series()
        if series is None or not ending.complete:
            return
        values, steps = series.curve.values, series.curve.steps
        fail = partial(self.fail, series=series.name)
        if 1 < len(values) < MIN_VALUES and values[-1] > 10 * abs(values[0]) > 0:
            said = f"{series.name} rose from {show_number(values[0])} to {show_number(values[-1])} by step {steps[-1]}"
            fail(f"{said}; expected it to fall", code="diverged", step=steps[-1], observed=values[-1])
        if len(values) < MIN_VALUES and (len(values) < 3 or len(set(values)) > 1):
            self.note = f"{plural(len(values), 'value')} of {series.name} cannot show a fall beyond noise"
            return
        self.judged = len(values)
        start, end, needed = measure_fall(values, self.settings.sigmas)
        if start - end <= needed:
            went = f"{series.name} went from {show_number(start)} to {show_number(end)} (smoothed)"
            wanted = f"expected it to fall by more than its noise, {needed:.3g}"
            message = f"{went} between steps {steps[0]} and {steps[-1]}; {wanted}"
            fail(message, code="no-drop", step=steps[-1], observed=end, expected=[None, start - needed])

    def _series(self) -> Series | None:
        stream = self.stream
        if self.settings.metric:
            return stream.series.get(self.settings.metric)
        choices = [stream.lead(Kind.LOSS), stream.series.get("probe/loss"), stream.lead(Kind.EVAL_LOSS)]
        present = [series for series in choices if series]
        return next((each for each in present if len(each.curve.values) >= MIN_VALUES), next(iter(present), None))


def measure_fall(values: Sequence[float], sigmas: float) -> tuple[float, float, float]:
    """Returns the smoothed first and last values, and the largest fall that noise could explain."""
    size = -(-len(values) // _MAX_BLOCKS)
    # A long run is judged by block medians, whose scatter includes the noise that neighbouring steps share.
    blocks = [median(values[index : index + size]) for index in range(0, len(values) - size + 1, size)]
    noise = max(_noise(blocks), _scatter(blocks[len(blocks) // 4 :]))
    # Noise that was measured on few values is itself uncertain.
    sigmas *= 1 + 3 / len(blocks)
    quarter = max(len(blocks) // 4, 2)
    tail = _mean_without_spikes(blocks[-quarter:], noise)
    # A loss may do all its falling in its first few steps, so shorter starts are tried with a higher threshold.
    trials = []
    for count, factor in ((quarter, 1.0), (max(quarter // 4, 2), 1.4), (1, 1.8)):
        start = _mean_without_spikes(blocks[:count], noise) if count == quarter else min(blocks[:count])
        error = noise * sqrt(1 / count + 1 / quarter)
        trials.append((start, tail, max(sigmas * factor * error, _LEAST_SHARE * abs(start))))
    if size > 1:
        trials.append((min(values[:2]), tail, max(2 * sigmas * _noise(values), _LEAST_SHARE * abs(values[0]))))
    return next((trial for trial in trials if trial[0] - trial[1] > trial[2]), trials[0])


def _noise(values: Sequence[float]) -> float:
    """Estimates noise from second differences, which ignore a trend. The largest are clipped."""
    differences = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    cap = 4 * (median(differences) or fmean(differences))
    return sqrt(fmean(min(each, cap, 1e150) ** 2 for each in differences) / 6)


def _scatter(values: Sequence[float]) -> float:
    """Estimates noise around a straight line, because second differences miss slow wandering."""
    half = len(values) // 2
    slope = median(later - earlier for earlier, later in zip(values, values[half:], strict=False)) / half
    residuals = [value - slope * index for index, value in enumerate(values)]
    centre = median(residuals)
    return 1.4 * median(abs(each - centre) for each in residuals)


def _mean_without_spikes(values: Sequence[float], noise: float) -> float:
    ceiling = (median(values) if len(values) > 2 else max(values)) + 3 * noise
    return sum(min(value, ceiling) / len(values) for value in values)


class _Divergence:
    """A loss has diverged once it stays high and is not on its way back down."""

    def __init__(self, check: LossDrop, series: Series) -> None:
        self._series = series
        self._fail = partial(check.fail, series=series.name)
        self._step, self._count = -1, 0
        self._start = self._smooth = self._best = self._threshold = self._noise = self._previous = 0.0
        self._high: deque[float] = deque(maxlen=_PATIENCE)
        self._high_count = self._high_since = self._zeros = 0
        self._lowest = float("inf")

    def add(self, step: int, value: float) -> None:
        if step <= self._step or not isfinite(value):
            return
        self._step = step
        if value == 0 and self._lowest > _FAR_FROM_ZERO and self._count:
            self._on_zero(step)
            return
        self._count += 1
        self._zeros = 0
        if value < self._lowest:
            self._lowest = value
        if self._count <= 3:
            self._start = self._smooth = self._best = max(self._start, value) if self._count > 1 else value
            self._noise = max(self._noise, abs(value - self._previous)) if self._count > 1 else 0.0
            self._set_threshold()
        elif value - 4 * self._noise > self._threshold:
            self._on_high(step, value)
            return
        else:
            self._high_count = 0
            change, noise = abs(value - self._previous), self._noise
            self._noise += 0.05 * (noise if change > 2 * noise > 0 else change - noise)
            self._smooth += 0.2 * (value - self._smooth)
            if self._smooth < self._best:
                self._best = self._smooth
                self._set_threshold()
        self._previous = value

    def _set_threshold(self) -> None:
        self._threshold = self._best + max(0.5 * (self._start - self._best), 0.1 * abs(self._start))

    def _on_zero(self, step: int) -> None:
        self._zeros += 1
        if self._zeros == _ZEROS_IN_A_ROW and not self._series.shadowed:
            what = f"{self._series.name} has been exactly 0 for {self._zeros} values at step {step}"
            why = f"straight from {show_number(self._previous)}; expected a real loss (Trainer prints NaN as 0)"
            self._fail(f"{what}, {why}", code="zero-loss", step=step, observed=0)

    def _on_high(self, step: int, value: float) -> None:
        if not self._high_count:
            self._high_since = step
            self._high.clear()
        self._high_count += 1
        self._high.append(value)
        recent = list(self._high)
        exploding = len(recent) >= 5 and recent[-5:] == sorted(recent[-5:]) and value > 10 * abs(self._start)
        patience = min(max(_PATIENCE, (self._count - self._high_count) // 20), _LONGEST_PATIENCE)
        if min(recent) < self._start:
            patience *= 3
        half = len(recent) // 2
        stays = median(recent[half:] or recent) - self._best >= 0.95 * (median(recent[:half] or recent) - self._best)
        diverged = (exploding and value > 2 * recent[-5]) or (self._high_count >= patience and stays)
        if diverged and not self._series.shadowed:
            what = f"{self._series.name} has diverged since step {self._high_since}: it is {show_number(value)}"
            wanted = f"expected it to stay near its best, {show_number(self._best)}, or to come back"
            message = f"{what} at step {step}; {wanted}"
            self._fail(message, code="diverged", step=step, observed=value, expected=[None, self._threshold])
