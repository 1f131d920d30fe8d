"""The stage reaches its last step, never stalls, and gives the values that it should."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from farm.checks.base import Check, Settings
from farm.events import Tick, Unreadable
from farm.model.context import DEFAULT_STALL, DEFAULT_STARTUP, Context, Ending
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.errors import did_you_mean
from farm.util.text import plural, show_duration


def _by_name(written: Any) -> Any:
    return written if isinstance(written, dict) else {"": written}


class ProgressSettings(Settings):
    values: Annotated[
        dict[str, Annotated[int, Field(ge=1)]],
        BeforeValidator(_by_name, json_schema_input_type=int | dict[str, int]),
    ] = {}
    """How many values the loss must have, or a mapping from metrics to such counts."""


class _Count:
    """Counts steps, and distinct values within each step, because ranks that share a pipe repeat each other."""

    def __init__(self) -> None:
        self.steps = self.different = 0
        self._step = -1
        self._values: set[float] = set()

    def add(self, step: int, value: float) -> None:
        if step > self._step:
            self._step, self._values = step, set()
            self.steps += 1
        if step == self._step and value not in self._values and len(self._values) < 4096:
            self._values.add(value)
            self.different += 1


class Progress(Check[ProgressSettings]):
    name = "progress"
    cause_parts = ("data", "ranks", "environment")
    settings_model = ProgressSettings
    nan_codes = ("loss-vanished",)
    needs = ("steps", "script_metrics")
    events = (Tick, Unreadable)
    order = 20
    looks_for = "a step"

    @classmethod
    def on_by_default(cls, context: Context) -> bool:
        stage = context.stage
        return stage.trains or any(each is not None for each in (stage.steps, stage.stall, stage.startup))

    def start(self) -> None:
        self._counts: dict[str, _Count] = {}
        self._last_tick = self._moved_at = 0.0
        self._stamp: float | None = None
        """The time of the latest step, by the clock of the node that gave it."""

    def follow(self, series: Series) -> Listener | None:
        if series.name in self.settings.values or ("" in self.settings.values and series.kind is Kind.LOSS):
            self._counts[series.name] = _Count()
            return self._counts[series.name].add
        return None

    def on_event(self, event: Tick | Unreadable) -> None:
        clock, stage = self.stream.clock, self.stage
        if isinstance(event, Unreadable):
            self.fail(event.message, code="unreadable", step=clock.step)
            return
        now = event.time or 0
        if clock.moved_at is not None and clock.moved_at != self._stamp:
            # The nodes' clocks drift apart as they leave out pauses, but a new step lies between two ticks.
            self._stamp, self._moved_at = clock.moved_at, min(max(clock.moved_at, self._last_tick), now)
        self._last_tick = now
        if clock.is_blind:
            return
        stall = stage.stall or (DEFAULT_STALL if stage.trains else None)
        startup = stage.startup or (DEFAULT_STARTUP if stage.trains or stage.steps else None)
        if clock.moved_at is not None:
            waited = now - self._moved_at
            if stage.steps is not None and (clock.reached or 0) >= stage.steps and stall:
                # Saving and evaluating after the last step may take as long as starting did.
                stall = max(stall, stage.startup or 0) if stage.stall else DEFAULT_STARTUP
                waited = min(waited, event.quiet or waited)
            if stall and waited > stall:
                self._stalled("no step for", waited, "stall", stall, f" after step {clock.step}")
        elif startup and now > startup:
            self._stalled("no first step after", now, "startup", startup)
        elif stall and not stage.trains and not stage.steps and event.quiet > stall:
            self._stalled("no output for", event.quiet, "stall", stall)

    def _stalled(self, what: str, waited: float, key: str, limit: float, when: str = "") -> None:
        message = f"stalled: {what} {show_duration(waited)}{when}; `{key}` allows {show_duration(limit)}"
        step = self.stream.clock.step
        self.fail(message, code="stalled", step=step, observed=waited, expected=[None, limit], stall=True)

    def finish(self, ending: Ending) -> None:
        clock, steps = self.stream.clock, self.stage.steps
        self.judged = max(clock.steps_run, clock.step is not None, not self.stage.trains and steps is None)
        is_short = ending.how == "finished" and steps is not None and (clock.reached is None or clock.reached < steps)
        if is_short and clock.may_have_missed(steps or 0):
            self.unjudged = f"it is not known whether the stage reached step {steps}"
        elif is_short:
            last = clock.last_update or clock.step
            reached = "without a single step" if last is None else f"at step {last}"
            message = f"the stage ended {reached}; expected it to reach step {steps}{self._hint()}"
            self.fail(message, code="ended-early", step=last, observed=last, expected=steps)
        loss = self.stream.lead(Kind.LOSS)
        if self.stream.lost_signals & ({"steps", "loss"} if loss and loss.probe else {"script_metrics"}):
            return
        if ending.how == "finished":
            self._count_values()
        if ending.complete and loss:
            self._judge_loss_steps(loss)

    def _hint(self) -> str:
        clock, loss = self.stream.clock, self.stream.lead(Kind.LOSS)
        if clock.basis == "counted":
            return " (its lines have no step numbers, so they were counted)"
        if loss and loss.first_step == 0 and clock.step == (self.stage.steps or 0) - 1:
            return f" (it counts from 0; if that is meant, write `steps: {clock.step}`)"
        return ""

    def _count_values(self) -> None:
        for name, expected in self.settings.values.items():
            series = self.stream.series.get(name) if name else self.stream.lead(Kind.LOSS)
            count = self._counts.get(series.name if series else "", _Count())
            if series is None or expected not in (series.count, count.steps, count.different):
                advice = "" if series else did_you_mean(name, self.stream.series)
                said = f"{series.name if series else name or 'the loss'} has {plural(count.different, 'value')}"
                message, step = f"{said}; expected {expected}{advice}", self.stream.clock.step
                self.fail(message, code="wrong-count", step=step, observed=count.different, expected=expected)

    def _judge_loss_steps(self, loss: Series) -> None:
        steps, clock = loss.curve.steps, self.stream.clock
        if len(steps) == 1 and loss.count >= 5 and loss.last_step < loss.first_step:
            message = f"the steps run backwards, from {loss.first_step} to {loss.last_step}; expected them to rise"
            self.fail(message, code="steps-backwards", step=loss.last_step, series=loss.name)
        if len(steps) < 3 or loss.counted or loss.probe or clock.basis != "script":
            return
        interval = max(later - earlier for earlier, later in pairwise(steps))
        for other in self.stream.series.values():
            same_start = (other.source_key, other.first_step) == (loss.source_key, loss.first_step)
            own_interval = other.kind in (Kind.EVAL, Kind.EVAL_LOSS, Kind.LOSS)
            if (
                same_start
                and other.count >= loss.count
                and not own_interval
                and other.last_step - steps[-1] > 3 * interval
            ):
                message = (
                    f"{loss.name} vanishes after step {steps[-1]}, while {other.name} goes on to step "
                    f"{other.last_step}; expected a loss to the end (some trainers leave out one that is NaN)"
                )
                self.fail(message, code="loss-vanished", step=steps[-1] + interval, series=loss.name)
