"""The loss falls by more than its own noise, and does not diverge. RL and GANs have losses that need not fall."""

from collections import deque
from functools import partial
from math import isfinite
from statistics import median

from pydantic import Field
from typing_extensions import Unpack

from farm.checks.base import Check, FindingFields, Settings
from farm.events.probe import Unstepped
from farm.model.context import Context, Ending
from farm.series.adversaries import starting_size, troubles
from farm.series.family import signs_of
from farm.series.names import RUNNING_LOSS, Kind, is_whole_loss
from farm.series.stream import Listener, Series
from farm.series.trend import MIN_VALUES, falls, measure_fall
from farm.util.text import plural, show_number

_FAR_FROM_ZERO, _ZEROS_IN_A_ROW = 0.1, 3
_PATIENCE, _LONGEST_PATIENCE = 10, 200
_BLOWN_UP = 1000
_TRIAL_VALUES, _LONGEST_TRIAL = 10, 400


class LossDropSettings(Settings):
    metric: str | None = None
    """The series that must fall. By default, the training loss."""
    sigmas: float = Field(2.5, gt=0)
    """How many standard errors the fall must exceed."""


class LossDrop(Check[LossDropSettings]):
    name = "loss_drop"
    settings_model = LossDropSettings
    consequences = {"diverged": ("no-drop",)}
    needs = ("whole-run", "steps", "loss", "script_metrics")
    events = (Unstepped,)
    order = 60
    looks_for = f"{MIN_VALUES} values of a loss"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        stage = context.stage
        return stage.trains and stage.profile != "rl" and (stage.kind == "train" or context.original is None)

    @classmethod
    def series_named_in(cls, settings: LossDropSettings) -> dict[str, str]:
        return {"loss": settings.metric} if settings.metric else {}

    def start(self) -> None:
        self._losses_without_optimizer: list[float] = []

    def on_event(self, event: Unstepped) -> None:
        if event.losses and not event.rank:
            self._losses_without_optimizer = list(filter(isfinite, event.losses))

    def _is_rl(self) -> bool:
        return bool(self.stream.family.rl) and not self.asked

    def _is_adversarial(self) -> bool:
        return bool(self.stream.family.adversarial) and not self.settings.metric

    def follow(self, series: Series) -> Listener | None:
        if series.kind is not Kind.LOSS or self.settings.metric not in (None, series.name):
            return None
        divergence = _Divergence(self, series) if series.leads else None
        if divergence is None and not _is_adversary(series):
            return None

        def add(step: int, value: float) -> None:
            if divergence:
                divergence.add(step, value)
            if abs(value) > _BLOWN_UP:
                self._stop_a_gan_that_blows_up(series, step)

        return add

    def fail_if_it_must_fall(self, message: str, *, code: str, **fields: Unpack[FindingFields]) -> None:
        """The family is asked only now, because the evidence for it may come later than the first loss."""
        must_fall = not self._is_adversarial() or fields["series"] in [each.name for each in self._reconstructions()]
        if must_fall and not self._is_rl():
            self.fail(message, code=code, **fields)

    def _stop_a_gan_that_blows_up(self, series: Series, step: int) -> None:
        if not self._is_adversarial() or series not in (losses := self._adversaries()):
            return
        values, limit = series.curve.values, _BLOWN_UP * starting_size(losses)
        if min(map(abs, values[-MIN_VALUES:])) > limit:
            went = f"{series.name} has diverged: it is {show_number(values[-1])} at step {step}"
            message = f"{went}; expected a GAN's losses to stay near their starting size"
            self.fail(message, code="diverged", step=step, series=series.name, observed=values[-1])

    def needs_more_steps(self) -> bool:
        series = self._series()
        if series is None or self._is_rl():
            return False
        lead = self.stream.lead(Kind.LOSS) or series
        if len(series.curve.values) >= MIN_VALUES and max(self.stream.updates, lead.count) >= _LONGEST_TRIAL:
            return False
        if len(lead.curve.values) < _TRIAL_VALUES:
            return True
        if self._is_adversarial() and (losses := self._adversaries()) and any(troubles(losses)):
            return True
        must_fall = self._reconstructions() if self._is_adversarial() else [series]
        # The margin is for later runs with another seed.
        return bool(must_fall) and not any(falls(each.curve.values, 1.5 * self.settings.sigmas) for each in must_fall)

    def finish(self, ending: Ending) -> None:
        series = self._series()
        if self._is_rl():
            self.note = f"the loss need not fall: this is taken for an RL run, since {self.stream.family.rl}"
        elif series is not None and ending.complete:
            if self._is_adversarial():
                self._judge_gan(series)
            else:
                self._judge_fall(series)

    def _judge_fall(self, series: Series, excuse: str = "") -> None:
        """With an `excuse`, a loss that does not fall is only a warning."""
        values, steps = series.curve.values, series.curve.steps
        report = partial(self.warn if excuse else self.fail, series=series.name)
        if 1 < len(values) < MIN_VALUES and values[-1] > 10 * abs(values[0]) > 0:
            said = f"{series.name} rose from {show_number(values[0])} to {show_number(values[-1])} by step {steps[-1]}"
            report(f"{said}; expected it to fall{excuse}", code="diverged", step=steps[-1], observed=values[-1])
        if len(values) < MIN_VALUES and (len(values) < 3 or len(set(values)) > 1):
            self.note = f"{plural(len(values), 'value')} of {series.name} cannot show a fall beyond noise"
            return
        self.judged = len(values)
        start, end, needed = measure_fall(values, self.settings.sigmas)
        if 0 < start - end <= needed and self._falls_between_its_lines(series):
            self.note = f"{series.name} is logged too rarely to show its fall, but the loss of each update falls"
        elif start - end <= needed:
            went = f"{series.name} went from {show_number(start)} to {show_number(end)} (smoothed)"
            wanted = f"expected it to fall by more than its noise, {needed:.3g}{excuse}"
            message = f"{went} between steps {steps[0]} and {steps[-1]}; {wanted}"
            report(message, code="no-drop", step=steps[-1], observed=end, expected=[None, start - needed])

    def _falls_between_its_lines(self, series: Series) -> bool:
        """A sparse log may miss the first updates, where the loss falls most, and has few values to measure noise."""
        measured = self.stream.series.get("probe/loss")
        values = measured.curve.values if measured else self._losses_without_optimizer
        is_the_main_loss = series is self.stream.lead(Kind.LOSS) and series.priority >= 0
        if not is_the_main_loss or self._is_adversarial() or len(values) < 2 * len(series.curve.values):
            return False
        return falls(values, self.settings.sigmas)

    def _judge_gan(self, main: Series) -> None:
        family, losses = self.stream.family, self._adversaries()
        for series, message, certain, is_dead in troubles(losses) if losses else ():
            report = partial(self.fail if certain else self.warn, step=series.last_step, series=series.name)
            report(message, code="dead-loss" if is_dead else "diverged", observed=series.curve.values[-1])
        if others := self._reconstructions():
            self._judge_fall(
                next((each for each in others if falls(each.curve.values, self.settings.sigmas)), others[0])
            )
        elif not family.names_an_adversary or (is_whole_loss(main.name) and not main.probe):
            self._judge_fall(main, excuse=", unless it is a GAN's")
        self.judged += sum(len(series.curve.values) for series in losses)
        self.note = f"adversarial losses need not fall: this is taken for a GAN, since {family.adversarial}"

    def _losses(self) -> list[Series]:
        losses = (each for each in self.stream.series.values() if each.kind is Kind.LOSS)
        return [each for each in losses if len(each.curve.values) >= MIN_VALUES]

    def _adversaries(self) -> list[Series]:
        """The discriminator's and the generator's losses, or the main loss if their names do not tell."""
        losses = self._losses()
        return [each for each in losses if _is_adversary(each)] or [each for each in losses if each.leads]

    def _reconstructions(self) -> list[Series]:
        """The losses that must fall even in a GAN. If the suite names such a loss, it is the only one."""
        losses = self._losses()
        named = [each for each in losses if each.name == self.stage.series.get("loss") and not _is_adversary(each)]
        return named or [each for each in losses if "reconstruction" in signs_of(each.name)]

    def _series(self) -> Series | None:
        stream = self.stream
        if self.settings.metric:
            return stream.series.get(self.settings.metric)
        choices = [
            stream.lead(Kind.LOSS),
            *map(stream.series.get, ("probe/loss", RUNNING_LOSS)),
            stream.lead(Kind.EVAL_LOSS),
        ]
        present = [series for series in choices if series]
        return next((each for each in present if len(each.curve.values) >= MIN_VALUES), next(iter(present), None))


def _is_adversary(series: Series) -> bool:
    signs = signs_of(series.name)
    return "reconstruction" not in signs and not signs.isdisjoint(("discriminator", "generator", "gan only"))


class _Divergence:
    """A loss has diverged once it stays high and is not on its way back down."""

    def __init__(self, check: LossDrop, series: Series) -> None:
        self._series = series
        self._fail = partial(check.fail_if_it_must_fall, series=series.name)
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
