"""Steady step time is no worse than in past runs, once the node's other work is allowed for."""

from collections import deque
from math import exp, isfinite, log
from statistics import median, stdev
from typing import Any

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.checks.drift import warn_of_cost_drift
from farm.events import Metrics, Tick
from farm.model.context import MIN_RUNS, Ending
from farm.series.names import Kind
from farm.series.stream import Listener, Series
from farm.util.text import show_duration

_WARM_UP = 3
_MIN_STEPS = 5
_BLOCK_STEPS, _BLOCK_SECONDS = 10, 3.0
_MAX_KEPT = 512
# Smaller differences, in seconds, come from the clock and the pipe.
_MIN_PER_STEP, _MIN_TOTAL = 0.002, 0.25
# Other jobs also slow a stage through shared caches and cores, which its wait time does not show.
_CROWDING = 0.35
# A starved stage loses far more than its wait shows, since its threads wait for one another and its caches go cold.
_STARVED_SHARE, _STARVED_CORES, _MORE_CROWDED = 0.3, 0.6, 0.25


class SpeedSettings(Settings):
    slowdown: float = Field(1.4, gt=1)
    """A step may take up to this many times as long as usual, or more if past runs vary a lot."""


class _StepTimes:
    """Step times from one source. Their median is judged, which leaves out evaluation and saves."""

    def __init__(self) -> None:
        self.seen = 0
        self.block: list[float] = []
        self.kept: deque[float] = deque(maxlen=_MAX_KEPT)
        self.slowest = 0.0
        self._skips_next = False

    def note_pause(self) -> None:
        """Forgets the steps that a pause may have touched, which include the next one."""
        self.seen -= len(self.block)
        self.block, self._skips_next = [], True

    def add(self, seconds: float) -> None:
        if self._skips_next:
            self._skips_next = False
            return
        self.seen += 1
        if self.seen > _WARM_UP and len(self.block) < _MAX_KEPT:
            self.block.append(seconds)


class Speed(Check[SpeedSettings]):
    name = "speed"
    cause_parts = ("data", "model", "precision", "forward", "backward", "ranks", "environment")
    judges_cost = True
    settings_model = SpeedSettings
    history_codes = ("*",)
    default_kinds = ("train", "resume")
    needs = ("whole-run", "steps", "quiet-machine")
    events = (Metrics, Tick)
    order = 65
    looks_for = f"the times of {_WARM_UP + _MIN_STEPS} steps"

    def start(self) -> None:
        self._timings = {"probe": _StepTimes(), "clock": _StepTimes(), "logged": _StepTimes()}
        self._step: int | None = None
        self._time = self._block_began = 0.0
        self._loads: list[Tick] = []
        self._crowding: deque[float] = deque(maxlen=_MAX_KEPT)
        self._waits: deque[float] = deque(maxlen=_MAX_KEPT)
        """For each block, the share of its time that the stage waited for cores, or 0 if it lacked little."""
        self._shares: deque[float] = deque(maxlen=_MAX_KEPT)
        """For each block, the share of its time that counted."""
        self._live = self._was_paused = self._was_starved = False

    def follow(self, series: Series) -> Listener | None:
        if series.kind is not Kind.STEP_TIME or not series.leads:
            return None
        timing = self._timings["probe" if series.probe else "logged"]
        return lambda step, value: timing.add(value) if isfinite(value) and value > 0 else None

    def on_event(self, event: Metrics | Tick) -> None:
        if event.time is None:
            return
        clock = self.stream.clock
        if type(event) is Tick:
            self._on_tick(event, event.time)
        elif clock.step != self._step and clock.step is not None:
            self._live = True
            if self._step is not None and clock.step > self._step:
                self._timings["clock"].add((event.time - self._time) / (clock.step - self._step))
            self._step, self._time = clock.step, event.time

    def _source(self) -> str:
        return "probe" if self._timings["probe"].seen else "clock" if self._live else "logged"

    def _on_tick(self, tick: Tick, now: float) -> None:
        if tick.paused:
            self._was_paused = True
            for each in self._timings.values():
                each.note_pause()
        timing = self._timings[self._source()]
        self._loads = [*self._loads[-63:], tick]
        if not timing.block:
            self._block_began, self._loads = now, [tick]
        elif len(timing.block) >= _BLOCK_STEPS and now - self._block_began >= _BLOCK_SECONDS:
            steps, seconds = len(timing.block), self._close_block(timing)
            timing.slowest = max(timing.slowest, seconds)
            self._judge(seconds, "slowest", steps, self._crowding[-1], self._waits[-1], self._shares[-1])
            self._block_began, self._loads = now, [tick]

    def _close_block(self, timing: _StepTimes) -> float:
        busy = [tick for tick in self._loads if tick.cores]
        # Other jobs matter only as much as this stage needs the CPU.
        exposure = [min(2 * tick.others / tick.cores, 1) * min(tick.used + tick.waiting, 1) for tick in busy]
        crowding = sum(exposure) / len(busy) if busy else 0.0
        # Time spent waiting for a core is excused only in proportion to the other jobs' load.
        lost = [min(tick.waiting, 4 * tick.others) / max(tick.used + tick.waiting, 1) for tick in busy]
        own = 1 - min(sum(lost) / len(lost), 0.95) if lost else 1.0
        times = [seconds * own for seconds in timing.block]
        timing.block = []
        timing.kept.extend(times[:: len(times) // 32 + 1])
        self._crowding.append(crowding)
        self._shares.append(own)
        self._waits.append(1 - own if busy and median(tick.waiting for tick in busy) > _STARVED_CORES else 0)
        return median(times)

    def _history(self, key: str) -> tuple[list[float], list[float]]:
        """Returns the past values that set the usual level, and those that show how much it varies."""
        past = self.context.baseline
        recent, earlier = (
            [
                fact.get(key, 1.0)
                for trace in traces
                if (fact := trace.facts.get(self.name)) and fact["source"] == self._source()
            ]
            for traces in (past.recent, past.earlier)
        )
        return recent, recent if len(recent) >= MIN_RUNS else earlier

    def _judge(self, seconds: float, key: str, steps: int, crowding: float, waited: float, share: float) -> None:
        level, noise = self._history(key)
        if not level or len(noise) < MIN_RUNS:
            return
        self.judged += steps
        # A busy night's times were excused as far as they could be, which is too far for steps that mostly sleep or
        # wait for a GPU. So a quieter run is held only to what those steps really took.
        usual = median(each * max(share / then, 1) for each, then in zip(level, self._history("share")[0], strict=True))
        crowding = max(crowding - median(self._history("crowding")[0]), 0)
        factor = max(self.settings.slowdown, exp(3 * stdev(map(log, noise)))) * (1 + _CROWDING * crowding)
        excess = seconds - usual
        noticeable = self._source() == "logged" or (excess > _MIN_PER_STEP and excess * steps > _MIN_TOTAL)
        if seconds > factor * usual and noticeable:
            unit, step = "" if self._source() == "logged" else " s", self.stream.clock.step
            what = f"a step takes {seconds:.3g}{unit} by step {step}, {seconds / usual:.2f} times the usual"
            message = f"{what} {usual:.3g}{unit}; expected at most {factor:.2f} times"
            if waited < _STARVED_SHARE or crowding < _MORE_CROWDED:
                self.fail(message, code="slow-steps", step=step, observed=seconds, expected=[None, factor * usual])
            elif not self._was_starved:
                self._was_starved = True
                message += f". The node may be the cause: the stage waited for a core for {waited:.0%} of the time"
                self.warn(message, code="busy-node", step=step, observed=seconds, expected=[None, factor * usual])

    def finish(self, ending: Ending) -> None:
        timing = self._timings[self._source()]
        if timing.block:
            self._close_block(timing)
        if timing.seen < _WARM_UP + _MIN_STEPS or not timing.kept:
            if self._was_paused and ending.complete:
                self.learning, self.note = self.asked, "the machine was paused, and too few other steps were timed"
            return
        if ending.complete:
            loads = median(self._crowding or [0]), median(self._waits or [0]), median(self._shares)
            self._judge(median(timing.kept), "steady", timing.seen - _WARM_UP, *loads)
            if self.judged and not self.failed and not self._was_starved:
                limits = self.settings.slowdown - 1, max(_MIN_PER_STEP, _MIN_TOTAL / timing.seen)
                warn_of_cost_drift(self, "step_seconds", "step time", median(timing.kept), *limits, show_duration)
        self.learning = not self.judged and ending.complete

    def remember(self) -> Any:
        timing = self._timings[self._source()]
        if timing.seen < _WARM_UP + _MIN_STEPS or not timing.kept or self._was_starved:
            return None
        steady = max(median(timing.kept), 1e-9)
        times = {"steady": steady, "slowest": max(timing.slowest, steady)}
        return {"source": self._source(), "crowding": median(self._crowding), "share": median(self._shares), **times}
