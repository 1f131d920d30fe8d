"""In reinforcement learning, the reward does not get worse."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.model.context import Context, Ending
from farm.series.names import EPISODE_RETURN, Kind, words_of
from farm.series.stream import Series
from farm.series.trend import MIN_VALUES, falls, measure_fall
from farm.util.text import plural, show_number

_BLOCKS = 16
_TRIAL_VALUES, _TRIAL_UPDATES = 10, 100
# A trial whose reward does not rise ends after this many updates, or after this many rewards if none is seen.
_LONGEST_TRIAL = 1000


class RewardSettings(Settings):
    sigmas: float = Field(4, gt=0)
    """How many standard errors a fall must exceed."""
    tolerance: float = Field(0.2, ge=0)
    """A fall of up to this share of the reward is only a warning."""


class Reward(Check[RewardSettings]):
    name = "reward"
    settings_model = RewardSettings
    needs = ("whole-run", "steps", "script_metrics")
    order = 60
    looks_for = f"{MIN_VALUES} values of a reward"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        stage = context.stage
        from_the_start = stage.kind == "train" or (stage.trains and context.original is None)
        return from_the_start and (stage.profile != "supervised" or "reward" in stage.series)

    def concerns_this_stage(self) -> bool:
        return bool(self.asked or self.stream.family.rl or "reward" in self.stage.series)

    def _series(self) -> Series | None:
        evaluations = (each for each in self.stream.series.values() if each.kind is Kind.EVAL)
        rewards = (each for each in evaluations if not {"reward", "return"}.isdisjoint(words_of(each.name)))
        return self.stream.lead(Kind.REWARD) or next(rewards, None)

    def needs_more_steps(self) -> bool:
        if not self.concerns_this_stage():
            return False
        series, updates = self._series(), self.stream.updates
        values = series.curve.values if series else []
        if updates >= _LONGEST_TRIAL * (1 if len(values) >= _TRIAL_VALUES else 10):
            return False
        if not updates and max(len(values), 0 if series else self.stream.clock.steps_run) >= _LONGEST_TRIAL:
            return False
        if len(values) < _TRIAL_VALUES or 0 < updates < _TRIAL_UPDATES:
            return True
        return not falls([-mean for mean in _block_means(values)], self.settings.sigmas)

    def finish(self, ending: Ending) -> None:
        if not ending.complete or not self.concerns_this_stage():
            return
        series = self._series()
        if series is None:
            self.note = "no reward was found; name it with `series: {reward: NAME}`"
            if self.stage.profile == "auto" and not self.asked:
                self.warn(
                    f"this is taken for an RL run, since {self.stream.family.rl}, but {self.note}", code="no-reward"
                )
            return
        values = series.curve.values
        if len(values) > 2 and len(set(values)) == 1:
            message = f"{series.name} is {show_number(values[0])} at every step; expected it to vary"
            self.warn(message, code="constant", step=series.last_step, series=series.name, observed=values[0])
        if len(values) < MIN_VALUES:
            self.note = f"{plural(len(values), 'value')} of {series.name} cannot show a fall beyond noise"
            return
        self.judged = len(values)
        means = _block_means(values)
        if falls(means, self.settings.sigmas):
            self._report_fall(series, means)
        else:
            self._look_for_collapse(series, means)

    def _report_fall(self, series: Series, means: list[float]) -> None:
        start, end, noise = measure_fall(means, self.settings.sigmas)
        # A mean over the latest episodes, such as `ep_rew_mean`, wanders further than its smoothness suggests.
        words = words_of(series.name)
        is_windowed = "mean" in words and EPISODE_RETURN.search(" ".join(words))
        allowed = max(noise, self.settings.tolerance * (1.5 if is_windowed else 1) * max(abs(start), abs(end)))
        excuse = self._why_it_may_fall(series) if start - end > allowed else "a short run may dip this far"
        went = f"{series.name} fell from {show_number(start)} to {show_number(end)} (smoothed)"
        message = f"{went} between steps {series.first_step} and {series.last_step}, where its noise is {noise:.3g}"
        (self.warn if excuse else self.fail)(
            f"{message}; {excuse or 'expected it to rise or to stay level'}",
            code="fell",
            step=series.last_step,
            series=series.name,
            observed=end,
            expected=[start - allowed, None],
        )

    def _why_it_may_fall(self, series: Series) -> str:
        if {"running", "ema", "smoothed"}.intersection(words_of(series.name)):
            return "a moving average may only be leaving its initial value"
        exploration = self.stream.series.get(self.stream.family.name_with("exploration") or "")
        if exploration and exploration.curve.values and exploration.curve.values[-1] < exploration.curve.values[0]:
            return f"that is common while {exploration.name} decays, since an untrained policy can be worse than chance"
        return ""

    def _look_for_collapse(self, series: Series, means: list[float]) -> None:
        peak = means.index(max(means))
        rose = falls([-mean for mean in means[: peak + 1]], self.settings.sigmas)
        if rose and means[-1] - means[0] < 0.2 * (means[peak] - means[0]):
            went = f"{series.name} rose from {show_number(means[0])} to {show_number(means[peak])} (smoothed)"
            message = f"{went}, and is back at {show_number(means[-1])} by step {series.last_step}"
            self.warn(message, code="collapsed", step=series.last_step, series=series.name, observed=means[-1])


def _block_means(values: Sequence[float]) -> list[float]:
    """Neighbouring rewards often share episodes, so noise is measured between blocks. Medians would hide a 0 or 1."""
    count = min(len(values), _BLOCKS)
    edges = [len(values) * index // count for index in range(count + 1)]
    return [fmean(values[start:end]) for start, end in pairwise(edges)]
