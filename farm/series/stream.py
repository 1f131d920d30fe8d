"""One stage's series: who gives each, which stands for what, and who listens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import get_args

from farm.events.core import Metrics, Source
from farm.model.curve import Curve
from farm.series.clock import Clock
from farm.series.names import Kind, classify
from farm.series.recorder import CurveRecorder

Listener = Callable[[int, float], None]

MAX_SERIES = 1000
PROBE_PREFIX = "probe/"
_PREFERENCE = {source: index for index, source in enumerate(get_args(Source))}
_COUNTED = len(_PREFERENCE)
# Within a series' first values, a better source or name replaces it outright.
_EARLY_VALUES = 3
# How long other ranks' values wait for rank 0, so that every run follows the same rank.
_HELD_SECONDS, _HELD_VALUES = 2.0, 256
# What pipeline ranks other than the last print for a loss.
_PLACEHOLDER_LOSS = -1.0
_COUNTABLE = (Kind.LOSS, Kind.GRAD_NORM, Kind.REWARD)


class Series:
    """The values of one name, from one source and one rank."""

    def __init__(self, name: str, kind: Kind, place: int, probe: bool, marks: Sequence[int]) -> None:
        self.name = name
        self.kind = kind
        self.probe = probe
        """The probe's own reading. Its steps are updates, counted on from the stage's `from_step`."""
        self.leads = False
        """It was taken for its kind: *the* loss. The script and the probe each have one."""
        self.shadowed = False
        """It is the probe's, and the script gives this kind too. May turn true at any time."""
        self.counted = False
        """It came without steps, and is numbered by counting."""
        self.count = 0
        self.first_step = 0
        self.last_step = 0
        self.place = place
        self.giver = 0
        self.early_until = 0
        self.listeners: list[Listener] = []
        self.recorder = CurveRecorder(marks)

    @property
    def curve(self) -> Curve:
        return self.recorder.curve


class Stream:
    def __init__(
        self,
        subscribe: Callable[[Series], list[Listener]],
        notify: Callable[[str], None],
        from_step: int | None = None,
        named: Mapping[str, str] | None = None,
        marks: Sequence[int] = (),
    ) -> None:
        self.series: dict[str, Series] = {}
        self.clock = Clock(from_step)
        self._subscribe, self._notify, self._marks = subscribe, notify, marks
        self._origin = from_step or 0
        self._named = {name: Kind(kind) for kind, name in (named or {}).items() if kind != "step"}
        self._leads: dict[tuple[Kind, bool], Series] = {}
        self._held: dict[str, list[tuple[int, int, float]]] = {}
        self._held_since: float | None = None
        self._counts: dict[tuple[str, int | None, str], int] = {}

    def kind_of(self, name: str) -> Kind:
        return self._named.get(name) or classify(name.removeprefix(PROBE_PREFIX))[0]

    def lead(self, kind: Kind) -> Series | None:
        """The series taken for a kind: the script's, or the probe's where the script gives none."""
        return self._leads.get((kind, False)) or self._leads.get((kind, True))

    def rivals(self, lead: Series) -> list[str]:
        """The names with as good a claim to a kind as the one that was taken."""
        return [
            other.name
            for other in self.series.values()
            if other is not lead and (other.kind, other.place, other.probe) == (lead.kind, lead.place, lead.probe)
            if other.giver == lead.giver and other.count > 1
        ]

    def place(self, event: Metrics) -> int:
        """Gives the event its final step and names, and moves the clock. Returns its giver, for `deliver`."""
        preference = _PREFERENCE[event.source]
        if event.source == "probe":
            event.values = {PROBE_PREFIX + name: value for name, value in event.values.items()}
            event.step = self._origin + (event.step or 0)
            self.clock.advance(event.step, "probe", preference, event.time)
        elif event.step is not None:
            self.clock.advance(event.step, "script", preference, event.time)
        else:
            preference += _COUNTED
            event.step = self._count(event, preference)
        return preference << 32 | (event.rank or 0)

    def _count(self, event: Metrics, preference: int) -> int:
        for name in event.values:
            known = self.series.get(name)
            if self.kind_of(name) in _COUNTABLE and (known.counted if known else self.clock.basis != "script"):
                key = (event.source, event.rank, name)
                if known or len(self.series) < MAX_SERIES:
                    step = self._counts[key] = self._counts.get(key, self._origin) + 1
                    self.clock.advance(step, "counted", preference, event.time)
                    return step
        if self.clock.basis == "probe":
            # The probe runs ahead of the log by chance, and a step must be the same in every run.
            return max(self._counts.values(), default=0)
        return self.clock.step or 0

    def deliver(self, event: Metrics, giver: int) -> None:
        step = event.step or 0
        for name, value in event.values.items():
            if value == _PLACEHOLDER_LOSS and self.kind_of(name) is Kind.LOSS:
                continue
            series = self.series.get(name)
            if series is None or series.giver != giver:
                if series is None and event.rank:
                    self._hold(name, giver, step, value, event.time)
                    continue
                if (series := self._claim(name, giver, step)) is None:
                    continue
            series.count += 1
            if series.count <= _EARLY_VALUES:
                series.early_until = step
                if series.count == 1:
                    series.first_step = step
            series.last_step = step
            if isfinite(value):
                series.recorder.add(step, value)
            for listener in series.listeners:
                listener(step, value)

    def _claim(self, name: str, giver: int, step: int) -> Series | None:
        """The series that a new giver may write to, if any."""
        old = self.series.get(name)
        if old is None and len(self.series) >= MAX_SERIES and not self._has_room_for(name):
            return None
        if old is not None:
            if giver > old.giver:
                return None
            if not _is_early(old, step) and not old.counted:
                old.giver = giver
                return old if step > old.last_step else None
        self._held.pop(name, None)
        kind, place = classify(name.removeprefix(PROBE_PREFIX))
        if name in self._named:
            kind, place = self._named[name], -1
        probe = giver >> 32 == _PREFERENCE["probe"]
        series = self.series[name] = Series(name, kind, place, probe, self._marks)
        series.giver, series.counted = giver, giver >> 32 >= _COUNTED
        self._elect(series, step)
        series.listeners = self._subscribe(series)
        return series

    def _has_room_for(self, name: str) -> bool:
        kind = self.kind_of(name)
        if kind is not Kind.OTHER and (kind, name.startswith(PROBE_PREFIX)) not in self._leads:
            return True
        self._notify(f"the stage gave more than {MAX_SERIES} metric names; later ones are checked only by `finite`")
        return False

    def _elect(self, series: Series, step: int) -> None:
        if series.kind is Kind.OTHER:
            return
        old = self._leads.get((series.kind, series.probe))
        if old is not None and old.name != series.name:
            better = _claim_of(series) < _claim_of(old)
            if not better or not (series.place < 0 or _is_early(old, step)):
                return
            old.leads = False
            old.listeners = self._subscribe(old)
            for past_step, value in zip(old.curve.steps, old.curve.values, strict=True):
                for listener in old.listeners:
                    listener(past_step, value)
        series.leads = True
        self._leads[series.kind, series.probe] = series
        probes = self._leads.get((series.kind, True))
        if probes is not None:
            probes.shadowed = (series.kind, False) in self._leads

    def _hold(self, name: str, giver: int, step: int, value: float, time: float | None) -> None:
        if not self._held:
            self._held_since = time
        held = self._held.setdefault(name, [])
        held.append((giver, step, value))
        if len(held) > _HELD_VALUES or len(self._held) > MAX_SERIES:
            self.release()

    def release(self, now: float | None = None) -> None:
        """Stops waiting for rank 0: at once, or if by `now` the wait has been long enough."""
        if now is not None and now - (self._held_since or 0) < _HELD_SECONDS:
            return
        held, self._held = self._held, {}
        for name, values in held.items():
            best = min(values)[0]
            for giver, step, value in values:
                if giver == best:
                    self.deliver(Metrics(step=step, values={name: value}), giver)


def _is_early(series: Series, step: int) -> bool:
    return series.count <= _EARLY_VALUES or step <= series.early_until


def _claim_of(series: Series) -> tuple[bool, int, int]:
    return series.place >= 0, series.giver >> 32, series.place
