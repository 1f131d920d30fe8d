"""No loss, gradient norm or reward is NaN or infinite, unless loss scaling or an unfinished episode explains it."""

from dataclasses import dataclass
from functools import partial
from math import isfinite, isnan, nan

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.events import Metrics
from farm.events.probe import LossScaling
from farm.model.context import Ending
from farm.model.verdict import Finding
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.text import show_number

# With no sign of loss scaling, the norm may still be infinite this many times in a row.
_UNEXPLAINED_IN_A_ROW = 3
# Episodes get longer as a policy learns, so a reward may stay NaN this many times as long as it has before.
_GAP_GROWTH = 3
# The signs of loss scaling come first, because they decide how a norm is judged.
_READING_ORDER = (Kind.LOSS_SCALE, Kind.SKIPPED, Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM)


class FiniteSettings(Settings):
    loss_scaling: bool | None = None
    """Whether the job uses loss scaling. By default this is learned from the probe or the log."""
    skips_in_a_row: int = Field(20, ge=0)
    """How many steps in a row loss scaling may skip. The default lets a scale of 2^32 come down."""
    skipped_share: float = Field(0.1, ge=0, le=1)
    """The share of all steps that loss scaling may skip, on top of `skips_in_a_row`."""


@dataclass
class _Skips:
    last_step: int = -1
    in_a_row: int = 0
    total: int = 0
    steps: int = 0
    seen_step: int = -1
    good_step: int | None = None


@dataclass
class _RewardGaps:
    """A mean over finished episodes is NaN while there are none."""

    name: str
    has_number: bool = False
    first_step: int = 0
    length: int = 0
    longest: int = 0
    """The most NaNs in a row that a number followed."""


class Finite(Check[FiniteSettings]):
    name = "finite"
    settings_model = FiniteSettings
    default_kinds = ("train", "resume")
    needs = ("steps", "loss", "grad_norm", "script_metrics")
    events = (Metrics, LossScaling)
    order = 10
    looks_for = "a loss or a gradient norm"

    @classmethod
    def signature(cls, finding: Finding) -> object:
        """One fault may show first in the loss or in the norm, so all findings count as the same."""
        return None

    def start(self) -> None:
        self._scaling = self.settings.loss_scaling
        self._skips: dict[str, _Skips] = {}
        self._rewards: dict[str, _RewardGaps] = {}

    def follow(self, series: Series) -> Listener | None:
        self._rewards.pop(series.name, None)
        if series.kind is not Kind.REWARD or not series.leads:
            return None
        self._rewards[series.name] = _RewardGaps(series.name)
        return partial(self._on_reward, self._rewards[series.name])

    def _on_reward(self, gaps: _RewardGaps, step: int, value: float) -> None:
        is_guarded = bool(self.stream.family.rl)
        self.judged += is_guarded
        if isfinite(value):
            gaps.has_number, gaps.longest, gaps.length = True, max(gaps.longest, gaps.length), 0
            return
        gaps.first_step, gaps.length = gaps.first_step if gaps.length else step, gaps.length + 1
        # Only a reward that began as NaN has shown that NaN is how it says that no episode has ended.
        is_overdue = gaps.has_number and gaps.length > (_GAP_GROWTH * (gaps.longest + 2) if gaps.longest else 0)
        if is_guarded and (is_overdue or not isnan(value)):
            message = f"{gaps.name} is {show_number(value)} from step {gaps.first_step}; expected a finite reward"
            self.fail(message, code="not-finite", step=step, series=gaps.name, observed=value)

    def on_event(self, event: Metrics | LossScaling) -> None:
        if isinstance(event, LossScaling):
            self._scaling = self.settings.loss_scaling is not False
            return
        values = event.values
        if self._scaling is None and "probe/backwards" in values and "probe/loss_scale" not in values:
            self._scaling = False
        kinds = {name: kind for name in values if (kind := self.stream.kind_of(name)) in _READING_ORDER}
        for name in sorted(kinds, key=lambda name: _READING_ORDER.index(kinds[name])):
            kind, value = kinds[name], values[name]
            if kind in (Kind.LOSS_SCALE, Kind.SKIPPED):
                if self.settings.loss_scaling is None and value != 0 and (value != 1 or kind is Kind.SKIPPED):
                    self._scaling = True
                continue
            self.judged += 1
            if kind is Kind.GRAD_NORM:
                self._on_norm(name, value, event)
            elif not isfinite(value):
                self._fail(name, value, event, "expected a finite loss")

    def _on_norm(self, name: str, value: float, event: Metrics) -> None:
        skips = self._skips.get(name)
        if skips is None:
            skips = self._skips[name if len(self._skips) < 1000 else ""] = _Skips()
        step = event.step or 0
        if step > skips.seen_step:
            skips.seen_step = step
            skips.steps += 1
        if isfinite(value):
            if step > skips.last_step:
                skips.in_a_row, skips.good_step = 0, step
        elif step > skips.last_step:
            skips.last_step = step
            skips.in_a_row += 1
            skips.total += 1
            if reason := self._why_not_a_skip(skips, value, event):
                self._fail(name, value, event, reason)

    def _why_not_a_skip(self, skips: _Skips, value: float, event: Metrics) -> str | None:
        if event.values.get("loss") == 0:
            return "expected a finite norm (the loss of 0 beside it is how Trainer prints NaN)"
        if self._scaling is False:
            return "expected a finite norm, since no loss scaling is in use"
        if not self._scaling and (isnan(value) or (skips.good_step and skips.in_a_row > _UNEXPLAINED_IN_A_ROW)):
            return "expected a finite norm (if fp16 loss scaling skips such steps, set `finite: {loss_scaling: true}`)"
        allowed = self.settings.skips_in_a_row
        if skips.in_a_row > allowed:
            return f"that makes {skips.in_a_row} skipped steps in a row, and loss scaling is allowed {allowed}"
        if skips.total > (budget := int(allowed + self.settings.skipped_share * skips.steps)):
            return f"that makes {skips.total} skipped steps of {skips.steps}, and loss scaling is allowed {budget}"
        return None

    def _fail(self, name: str, value: float, event: Metrics, expected: str) -> None:
        where = f" on rank {event.rank}" if event.rank else ""
        message = f"{name} is {show_number(value)} at step {event.step}{where}; {expected}"
        self.fail(message, code="not-finite", step=event.step, series=name, observed=value)

    def finish(self, ending: Ending) -> None:
        for gaps in self._rewards.values():
            if ending.how == "finished" and self.stream.family.rl and gaps.length > _GAP_GROWTH * gaps.longest:
                message = f"{gaps.name} is NaN from step {gaps.first_step} to the end; expected a finite reward"
                self.fail(message, code="not-finite", step=gaps.first_step, series=gaps.name, observed=nan)
        for name, skips in self._skips.items():
            if skips.total:
                self.note = f"{skips.total} steps were taken as skipped by loss scaling"
            if ending.complete and skips.in_a_row and (skips.good_step is None or not self._scaling):
                message = f"{name} is not finite at step {skips.last_step} and never recovers; expected a finite norm"
                self.fail(message, code="not-finite", step=skips.last_step, series=name)
