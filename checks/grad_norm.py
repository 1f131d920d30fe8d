"""The gradient norm is neither stuck at zero nor exploding."""

from functools import partial
from math import inf, isfinite

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.model.context import Ending
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.text import show_number

_SETTLING_VALUES = 5
_HIGH_IN_A_ROW = 5


class GradNormSettings(Settings):
    zeros: int | None = Field(None, ge=1)
    """This many zeros in a row fail. The default is 3, except in RL and GANs, where zeros are normal."""
    growth: float = Field(50, gt=1)
    """The norm has exploded if it stays this many times above its usual level."""
    max: float | None = Field(None, gt=0)
    """No single value may exceed this."""


class GradNorm(Check[GradNormSettings]):
    name = "grad_norm"
    settings_model = GradNormSettings
    default_kinds = ("train", "resume")
    needs = ("steps", "grad_norm", "script_metrics")
    order = 30
    looks_for = "a gradient norm"

    @property
    def zeros_to_fail(self) -> int | None:
        """Rewards that tie give no gradient, and neither does a hinge loss whose margins are met."""
        family = self.stream.family
        return self.settings.zeros or (None if family.rl or family.adversarial else 3)

    def follow(self, series: Series) -> Listener | None:
        return _NormTracker(self, series).add if series.leads and series.kind is Kind.GRAD_NORM else None

    def finish(self, ending: Ending) -> None:
        series = self.stream.lead(Kind.GRAD_NORM)
        never_moved = series is not None and series.curve.values and not any(series.curve.values)
        if series and never_moved and ending.complete and not self.settings.zeros:
            message = f"{series.name} is 0 at every step up to {series.last_step}; expected a norm above 0"
            report = self.warn if self.stage.profile == "rl" else self.fail
            report(message, code="zero-norm", step=series.last_step, series=series.name, observed=0)


class _NormTracker:
    def __init__(self, check: GradNorm, series: Series) -> None:
        self._check, self._series = check, series
        self._max, self._growth = check.settings.max or inf, check.settings.growth
        self._fail = partial(check.fail, series=series.name)
        self._step = -1
        self._zeros = self._highs = self._since = self._count = 0
        self._first_level = self._level = 0.0
        self._last: tuple[int, float] | None = None

    def add(self, step: int, value: float) -> None:
        if step <= self._step or self._series.shadowed or not isfinite(value):
            return
        self._step = step
        self._check.judged += 1
        if value == 0:
            self._on_zero(step)
            return
        self._zeros = 0
        self._count += 1
        if value > self._max:
            message = f"{self._series.name} is {show_number(value)} at step {step}; expected at most {self._max:g}"
            self._fail(message, code="above-max", step=step, observed=value, expected=[None, self._max])
        elif self._count <= _SETTLING_VALUES and (self._count <= 2 or value < self._growth**2 * self._level):
            self._first_level = self._level = max(self._level, value)
        elif value > self._growth * self._level and value > self._growth * self._first_level / 10:
            self._on_high(step, value)
            return
        else:
            self._highs = 0
            # The usual level rises slowly, so that it cannot keep up with a steady explosion.
            self._level += 0.02 * (self._level if value > 2 * self._level else value - self._level)
        self._last = step, value

    def _on_zero(self, step: int) -> None:
        self._since = self._since if self._zeros else step
        self._zeros += 1
        # A norm that fell to 0.001 and then to 0.000 may only be too small for the log's digits.
        rounded = self._last and not self._series.probe and self._last[1] in (1e-3, 1e-4, 1e-5, 1e-6)
        if self._zeros != self._check.zeros_to_fail or rounded:
            return
        before = f"it was {show_number(self._last[1])} at step {self._last[0]}" if self._last else "expected above 0"
        message = f"{self._series.name} has been 0 since step {self._since}; {before}"
        self._fail(message, code="zero-norm", step=step, observed=0)

    def _on_high(self, step: int, value: float) -> None:
        self._since = self._since if self._highs else step
        self._highs += 1
        if self._highs >= _HIGH_IN_A_ROW and self._last:
            now = f"it is {value:.3g} at step {step}, and its usual level was {self._level:.3g}"
            message = f"{self._series.name} has exploded since step {self._since}: {now}"
            limit = self._growth * self._level
            # A critic's gradients start near 0, and grow by this much in a healthy run.
            may_be_healthy = self._check.stream.family.adversarial and value < self._growth * limit
            report = self._check.warn if may_be_healthy else self._check.fail
            report(
                message, code="exploded", step=step, series=self._series.name, observed=value, expected=[None, limit]
            )
