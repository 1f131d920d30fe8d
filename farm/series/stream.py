"""Sorts a stage's metrics into series, picks the main one of each kind, and passes values to the checks."""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import NamedTuple, get_args

from farm.events.core import Metrics, Source
from farm.series.clock import Clock
from farm.series.family import Family
from farm.series.names import Kind, classify
from farm.series.recorder import CurveRecorder
from farm.util.text import show_names

Listener = Callable[[int, float], None]

MAX_SERIES = 1000
PROBE_PREFIX = "probe/"
_SOURCES = get_args(Source)
# Within a series' first values, a better source or name may still replace it.
_EARLY_VALUES = 3
# How long other ranks' values wait for rank 0, so that every run follows the same rank.
_HELD_SECONDS, _HELD_VALUES = 2.0, 256
# In pipeline parallelism, every rank but the last prints this as its loss.
PLACEHOLDER_LOSS = -1.0
_HOOKED_SOURCES = {"steps": ("probe",), "script_metrics": ("framework", "wandb")}
_COUNTABLE = (Kind.LOSS, Kind.GRAD_NORM, Kind.REWARD)


class SourceKey(NamedTuple):
    """Where values come from. If a name comes from several places, the one with the lowest key is followed."""

    preference: int
    """The source's index in `Source`. Values that came without steps are placed after all the others."""
    rank: int


class Series:
    """The values of one name, from one source and one rank."""

    def __init__(
        self, name: str, kind: Kind, priority: int, source_key: SourceKey, resume_steps: Sequence[int]
    ) -> None:
        self.name = name
        self.kind = kind
        self.probe = source_key.preference == _SOURCES.index("probe")
        """True if the probe measured it. Its steps are then optimizer updates, counted on from `from_step`."""
        self.leads = False
        """True if it is the main series of its kind. The script and the probe each have one."""
        self.shadowed = False
        """True if it is the probe's and the script gives this kind too. It may become true at any time."""
        self.counted = source_key.preference >= len(_SOURCES)
        """True if its values came without steps, and are numbered by counting."""
        self.count = self.first_step = self.last_step = self.early_until = 0
        self.priority, self.source_key = priority, source_key
        self.listeners: list[Listener] = []
        self.recorder = CurveRecorder(resume_steps)
        self.curve = self.recorder.curve

    @property
    def source(self) -> str:
        return str(_SOURCES[self.source_key.preference % len(_SOURCES)])


class Stream:
    def __init__(
        self,
        subscribe: Callable[[Series], list[Listener]],
        notify: Callable[[str], None],
        from_step: int | None,
        named: Mapping[str, str],
        resume_steps: Sequence[int],
        family: Family,
    ) -> None:
        self.family = family
        self.series: dict[str, Series] = {}
        self.clock = Clock(from_step)
        self.time: float | None = None
        """When the latest values were reported, or read from a log."""
        self.recounted = False
        """True if the log's steps cannot be matched with those that an older release stored for it."""
        self.lost_signals: set[str] = set()
        """The probe's signals that failed hooks have cost."""
        self.first_placeholder: dict[str, int] = {}
        """For each loss that was ever given as -1, the first step at which it was."""
        self._subscribe, self._notify, self._resume_steps = subscribe, notify, resume_steps
        self._origin = from_step or 0
        self._named = {name: Kind(kind) for kind, name in named.items() if kind != "step"}
        self._leads: dict[tuple[Kind, bool], Series] = {}
        self._held: dict[str, list[tuple[SourceKey, int, float]]] = {}
        self._held_since: float | None = None
        self._counts: dict[tuple[str, int | None, str], int] = {}

    @property
    def updates(self) -> int:
        """How many optimizer steps the probe has seen."""
        rates = self.series.get(f"{PROBE_PREFIX}lr")
        return rates.count if rates else 0

    def lose(self, signals: Sequence[str]) -> None:
        """Takes note of a failed hook, so that other sources stand in for the ones that it fed."""
        self.lost_signals.update(signals)
        sources = [_SOURCES.index(source) for signal in signals for source in _HOOKED_SOURCES.get(signal, ())]
        if sources:
            self.clock.lose([*sources, *(index + len(_SOURCES) for index in sources)])

    def kind_of(self, name: str) -> Kind:
        if known := self.series.get(name):
            return known.kind
        return self._named.get(name) or classify(name.removeprefix(PROBE_PREFIX))[0]

    def lead(self, kind: Kind) -> Series | None:
        """The series taken for a kind: the script's, or the probe's where the script gives none."""
        return self._leads.get((kind, False)) or self._leads.get((kind, True))

    def tied_with(self, lead: Series) -> list[str]:
        """The names that could just as well have been taken as the main series of this kind."""
        order = lead.priority, lead.source_key
        equals = [other for other in self._alternatives(lead) if (other.priority, other.source_key) == order]
        return [other.name for other in equals if other.count > 1]

    def _alternatives(self, lead: Series) -> list[Series]:
        return [other for other in self.series.values() if other is not lead and other.kind is lead.kind]

    def explain_choice(self, lead: Series) -> str:
        """Says in one sentence why this series was taken as the main one of its kind."""
        others = [other for other in self._alternatives(lead) if other.probe == lead.probe]
        names = show_names(repr(other.name) for other in others)
        if lead.name in self._named:
            why = "`series` names it"
        elif lead.probe:
            why = "the script gave none"
        elif not others:
            why = "the script gave no other name of that kind"
        elif all(_lead_order(lead) < _lead_order(other) for other in others):
            why = f"its source or its name ranks above {names}"
        else:
            why = f"it ranked best among the first to arrive, and the others are {names}"
        return f"took {lead.name!r} (source: {lead.source}) as the {lead.kind.value}, because {why}"

    def assign_step(self, event: Metrics) -> SourceKey:
        """Gives the event its final step and names, and advances the clock. Returns the key that `deliver` takes."""
        preference = _SOURCES.index(event.source)
        self.time, self.recounted = event.time, self.recounted or event.recounted
        if event.source == "probe":
            event.values = {PROBE_PREFIX + name: value for name, value in event.values.items()}
            event.step = self._origin + (event.step or 0)
            self.clock.advance(event.step, "probe", preference, event.time)
        elif event.step is not None:
            self.clock.advance(event.step, "script", preference, event.time)
        else:
            preference += len(_SOURCES)
            event.step = self._count(event, preference)
        return SourceKey(preference, event.rank or 0)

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
            # How far the probe is ahead of the log varies, and a value's step must be the same in every run.
            return max(self._counts.values(), default=0)
        return self.clock.step or 0

    def deliver(self, event: Metrics, source_key: SourceKey) -> None:
        step = event.step or 0
        if not event.values.keys() <= self.series.keys():
            self.family.note_names(event.values)
        for name, value in event.values.items():
            if value == PLACEHOLDER_LOSS and self.kind_of(name) is Kind.LOSS:
                if len(self.first_placeholder) < MAX_SERIES:
                    self.first_placeholder.setdefault(name, step)
                continue
            series = self.series.get(name)
            if series is None or series.source_key != source_key:
                if series is None and event.rank:
                    self._hold(name, source_key, step, value, event.time)
                    continue
                if (series := self._open_series(name, source_key, step)) is None:
                    continue
            series.count += 1
            if series.count == 1:
                series.first_step = step
            if series.count <= _EARLY_VALUES:
                series.early_until = step
            series.last_step = step
            if isfinite(value):
                series.recorder.add(step, value)
            for listener in series.listeners:
                listener(step, value)

    def _open_series(self, name: str, source_key: SourceKey, step: int) -> Series | None:
        """Returns the series that a new source may write to, or None if the source that it has is better."""
        old = self.series.get(name)
        if old is None and len(self.series) >= MAX_SERIES and not self._has_room_for(name):
            return None
        if old is not None:
            if source_key > old.source_key:
                if not self._stands_in(source_key, old) or step <= old.last_step:
                    return None
                old.source_key = source_key
                return old
            if not _is_early(old, step) and not old.counted:
                old.source_key = source_key
                return old if step > old.last_step else None
        self._held.pop(name, None)
        kind, priority = classify(name.removeprefix(PROBE_PREFIX))
        if name in self._named:
            kind, priority = self._named[name], -1
        elif name == self.family.scored_reward:
            kind = Kind.REWARD
        series = self.series[name] = Series(name, kind, priority, source_key, self._resume_steps)
        self._choose_lead(series, step)
        series.listeners = self._subscribe(series)
        if series.leads and kind is Kind.LOSS and not series.probe:
            series.listeners.insert(0, self.family.note_loss)
        return series

    def _stands_in(self, source_key: SourceKey, old: Series) -> bool:
        """True if a hook of the series' source has failed, and this other source numbers its values too."""
        is_lost = "script_metrics" in self.lost_signals and old.source in _HOOKED_SOURCES["script_metrics"]
        return is_lost and old.source_key.preference < source_key.preference < len(_SOURCES)

    def _has_room_for(self, name: str) -> bool:
        kind = self.kind_of(name)
        if kind is not Kind.OTHER and (kind, name.startswith(PROBE_PREFIX)) not in self._leads:
            return True
        self._notify(f"the stage gave more than {MAX_SERIES} metric names; later ones are checked only by `finite`")
        return False

    def _choose_lead(self, series: Series, step: int) -> None:
        if series.kind is Kind.OTHER:
            return
        old = self._leads.get((series.kind, series.probe))
        if old is not None and old.name != series.name:
            better = _lead_order(series) < _lead_order(old)
            if not better or not (series.priority < 0 or _is_early(old, step)):
                return
            old.leads = False
            old.listeners = self._subscribe(old)
            for past_step, value in zip(old.curve.steps, old.curve.values, strict=True):
                for listener in old.listeners:
                    listener(past_step, value)
        series.leads = True
        self._leads[series.kind, series.probe] = series
        if probes := self._leads.get((series.kind, True)):
            probes.shadowed = (series.kind, False) in self._leads

    def _hold(self, name: str, source_key: SourceKey, step: int, value: float, time: float | None) -> None:
        if not self._held:
            self._held_since = time
        held = self._held.setdefault(name, [])
        held.append((source_key, step, value))
        if len(held) > _HELD_VALUES or len(self._held) > MAX_SERIES:
            self.release()

    def release(self, now: float | None = None) -> None:
        """Delivers the values that were held while waiting for rank 0. Given `now`, only if the wait is over."""
        if now is not None and now - (self._held_since or 0) < _HELD_SECONDS:
            return
        held, self._held = self._held, {}
        for name, values in held.items():
            best = min(values)[0]
            for source_key, step, value in values:
                if source_key == best:
                    self.deliver(Metrics(step=step, values={name: value}), source_key)


def _is_early(series: Series, step: int) -> bool:
    return series.count <= _EARLY_VALUES or step <= series.early_until


def _lead_order(series: Series) -> tuple[bool, int, int]:
    return series.priority >= 0, series.source_key.preference, series.priority
