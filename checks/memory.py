"""Memory does not keep growing after warm-up, and its peak is near that of past runs."""

from collections import deque
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any

from pydantic import ByteSize, Field

from farm.checks.base import Check, Settings
from farm.checks.drift import warn_of_cost_drift
from farm.events import Metrics
from farm.model.context import MIN_RUNS, Ending
from farm.series.stream import Listener, Series
from farm.util.text import show_bytes

_NAMES = {
    "probe/host_memory": "host memory",
    "probe/gpu_memory": "GPU memory",
    "probe/gpu_memory_held": "GPU memory held between steps",
}
# The first release stored what is held between steps under the name that the peak has now.
_STORED_AS = {"probe/gpu_memory": "probe/gpu_memory_peak", "probe/gpu_memory_held": "probe/gpu_memory"}
_WARM_UP = 3
_WINDOWS = 9
_MIB = 1 << 20


class MemorySettings(Settings):
    growth: ByteSize = ByteSize(64 * _MIB)
    """Steady growth fails once it exceeds this, and a twentieth of the memory in use."""
    peak: float = Field(1.25, gt=1)
    """The peak may be this many times the highest of past runs."""


class Memory(Check[MemorySettings]):
    name = "memory"
    cause_parts = ("data", "model", "precision", "forward", "backward", "ranks", "environment")
    judges_cost = True
    settings_model = MemorySettings
    history_codes = ("high-peak", "drift")
    default_kinds = ("train", "resume")
    needs = ("steps", "memory")
    events = (Metrics,)
    order = 45
    looks_for = "memory readings, which need the probe"

    def start(self) -> None:
        self._usages: dict[str, _Usage] = {}

    def follow(self, series: Series) -> Listener | None:
        return self._watch(series.name, 0).add if series.name in _NAMES else None

    def on_event(self, event: Metrics) -> None:
        """The series holds only one rank's readings, and any other rank may leak too."""
        if event.rank and event.source == "probe":
            for name in _NAMES.keys() & event.values.keys():
                usage = self._usages.get(_key(name, event.rank)) or self._watch(name, event.rank)
                usage.add(event.step or 0, event.values[name])

    def _watch(self, name: str, rank: int) -> "_Usage":
        past, key = self.context.baseline, _key(name, rank)
        peaks = [peak for trace in past.recent if (peak := trace.facts.get(self.name, {}).get(key))]
        known = len(peaks) >= (1 if past.accepted else MIN_RUNS)
        self._usages[key] = _Usage(self, name, rank, max(peaks) if known else inf)
        return self._usages[key]

    def finish(self, ending: Ending) -> None:
        for cost in ("host_memory", "gpu_memory"):
            peaks = [usage.peak for key, usage in self._usages.items() if key.startswith(f"probe/{cost}")]
            if peaks and ending.complete:
                label = f"the peak of {_NAMES[f'probe/{cost}']}"
                warn_of_cost_drift(self, cost, label, max(peaks), self.settings.peak - 1, 64 * _MIB, show_bytes)

    def remember(self) -> Any:
        return {name: usage.peak for name, usage in self._usages.items()} or None


def _key(name: str, rank: int) -> str:
    name = _STORED_AS.get(name, name)
    return f"{name}@{rank}" if rank else name


class _Usage:
    """A leak raises the lowest reading of one window after another. Windows of 2, 4, 8... readings are watched."""

    def __init__(self, check: Memory, name: str, rank: int, usual_peak: float) -> None:
        self._check, self._usual_peak = check, usual_peak
        self._fail = partial(check.fail, series=name)
        self._label = _NAMES[name] + (f" on rank {rank}" if rank else "")
        self.peak = 0.0
        self._seen = 0
        self._warm = 0, 0.0
        self._pending: list[tuple[int, float] | None] = []
        self._minima: list[deque[tuple[int, float]]] = []

    def add(self, step: int, value: float) -> None:
        self._seen += 1
        self._check.judged += 1
        if value > self.peak:
            self.peak = value
            if value > (limit := max(self._check.settings.peak * self._usual_peak, self._usual_peak + 64 * _MIB)):
                usual = f"the highest in past runs is {show_bytes(self._usual_peak)}"
                message = f"{self._label} reaches {show_bytes(value)} at step {step}; {usual}"
                self._fail(message, code="high-peak", step=step, observed=value, expected=[None, limit])
        if self._seen > _WARM_UP:
            self._add_minimum(0, step, value)
        else:
            self._warm = step, value

    def _add_minimum(self, level: int, step: int, value: float) -> None:
        if level == len(self._pending):
            self._pending.append(None)
            self._minima.append(deque(maxlen=_WINDOWS))
        first = self._pending[level]
        self._pending[level] = None if first else (step, value)
        if first is None:
            return
        minima = self._minima[level]
        minima.append((step, min(first[1], value)))
        grown = minima[-1][1] - minima[0][1]
        if len(minima) == _WINDOWS and grown > self._check.settings.growth and grown > minima[0][1] / 20:
            self._judge(minima, grown)
        self._add_minimum(level + 1, *minima[-1])

    def _judge(self, minima: deque[tuple[int, float]], grown: float) -> None:
        values = [value for _, value in minima][::2]
        rises = [later - earlier for earlier, later in pairwise(values)]
        # Neither a cache, which fills more and more slowly, nor an allocator, which grows in jumps, is a leak.
        steady = min(rises) > grown / 10 and sum(rises[2:]) > 0.7 * sum(rises[:2])
        (since, start), (step, end) = minima[0], minima[-1]
        steady &= grown * (step - self._warm[0]) >= 0.7 * (end - self._warm[1]) * (step - since)
        # Growth that stays under the peak of past runs is not a leak.
        if steady and not (self._usual_peak < inf and self.peak <= self._usual_peak):
            rate = f"{self._label} grows by {show_bytes(grown / max(step - since, 1))} a step"
            span = f"from {show_bytes(start)} at step {since} to {show_bytes(end)} at step {step}"
            self._fail(f"{rate}, {span}; expected it to level off after warm-up", code="leak", step=step, observed=end)
