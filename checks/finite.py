"""No loss or gradient norm is NaN or infinite, bar the steps that loss scaling skips."""

from __future__ import annotations

from dataclasses import dataclass
from math import isfinite, isnan

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.events import Metrics
from farm.model.context import Ending
from farm.series.names import Kind
from farm.util.text import show_number

_Layout = tuple[list[tuple[str, int]], list[str], list[str]]
"""Of an event's names: the signs of loss scaling, each with its value without any; the losses; the norms."""
# With no sign of loss scaling, an infinite norm gets the benefit of the doubt this many times in a row.
_UNEXPLAINED_IN_A_ROW = 3


class FiniteSettings(Settings):
    loss_scaling: bool | None = None
    """Whether the job uses it. By default the probe or the log says."""
    skips_in_a_row: int = Field(20, ge=0)
    """Enough for a scale of 2^32 to come down."""
    skipped_share: float = Field(0.1, ge=0, le=1)
    """Of all steps, beyond `skips_in_a_row`."""


@dataclass
class _Skips:
    last_step: int = -1
    in_a_row: int = 0
    total: int = 0
    steps: int = 0
    seen_step: int = -1
    good_step: int | None = None


class Finite(Check[FiniteSettings]):
    name = "finite"
    settings_model = FiniteSettings
    default_kinds = ("train", "resume")
    needs = ("steps", "loss", "grad_norm", "script_metrics")
    events = (Metrics,)
    order = 10
    looks_for = "a loss or a gradient norm"

    def start(self) -> None:
        self._scaling = self.settings.loss_scaling
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._skips: dict[str, _Skips] = {}

    def on_event(self, event: Metrics) -> None:
        values = event.values
        layout = self._layouts.get(tuple(values))
        if layout is None:
            layout = self._layout(tuple(values))
        signs, losses, norms = layout
        for name, idle in signs:
            if self.settings.loss_scaling is None and values[name] not in (0, idle):
                self._scaling = True
        for name in losses:
            self.judged += 1
            if not isfinite(values[name]):
                self._fail(name, values[name], event, "expected a finite loss")
        for name in norms:
            self.judged += 1
            self._on_norm(name, values[name], event)

    def _layout(self, names: tuple[str, ...]) -> _Layout:
        def of(*kinds: Kind) -> list[str]:
            return [name for kind in kinds for name in names if self.stream.kind_of(name) is kind]

        if len(self._layouts) > 256:
            self._layouts.clear()
        if "probe/backwards" in names and "probe/loss_scale" not in names and self._scaling is None:
            self._scaling = False
        signs = [(name, 1) for name in of(Kind.LOSS_SCALE)] + [(name, 0) for name in of(Kind.SKIPPED)]
        self._layouts[names] = signs, of(Kind.LOSS, Kind.EVAL_LOSS), of(Kind.GRAD_NORM)
        return self._layouts[names]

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
            if reason := self._not_a_skip(skips, value, event):
                self._fail(name, value, event, reason)

    def _not_a_skip(self, skips: _Skips, value: float, event: Metrics) -> str | None:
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
        self.fail(message, step=event.step, series=name)

    def finish(self, ending: Ending) -> None:
        for name, skips in self._skips.items():
            if skips.total:
                self.note = f"{skips.total} steps were taken as skipped by loss scaling"
            if ending.complete and skips.in_a_row and (skips.good_step is None or not self._scaling):
                message = f"{name} is not finite at step {skips.last_step} and never recovers; expected a finite norm"
                self.fail(message, step=skips.last_step, series=name)
