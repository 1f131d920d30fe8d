"""Finds a series in a stage's trusted runs, where it may have had another name."""

from collections.abc import Sequence
from typing import Any

from farm.model.context import Baseline, Trace
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.stream import PROBE_PREFIX, Series, Stream
from farm.util.private_text import hide_text

_MAIN_KINDS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR, Kind.REWARD)


def facts_of(trace: Trace) -> dict[str, Any]:
    """What the `baseline` check stored with a run. Runs from older releases have nothing."""
    return dict(trace.facts.get("baseline", {}))


class TrustedSeries:
    def __init__(self, baseline: Baseline, stream: Stream) -> None:
        self._stream = stream
        self._latest = baseline.recent[-1] if baseline.recent else Trace()
        self.former_names: dict[str, list[str]] = dict(facts_of(self._latest).get("former_names", {}))
        """The earlier names of each renamed series, oldest first."""

    def first_name(self, name: str) -> str:
        return self.former_names.get(name, [name])[0]

    def note_rename(self, old: str, new: str) -> None:
        if old != hide_text(new):
            self.former_names[new] = [*self.former_names.get(old, []), old]

    def is_new(self, series: Series) -> bool:
        return not series.probe and self._latest.curves.keys().isdisjoint((series.name, hide_text(series.name)))

    def replaced_by(self, series: Series) -> str | None:
        """If the series has a new name and is the main one of its kind, returns the name of the earlier main one."""
        old = self._latest.leads.get(series.kind.value, PROBE_PREFIX)
        replaces = series.leads and series.kind in _MAIN_KINDS and self.is_new(series)
        return old if replaces and not old.startswith(PROBE_PREFIX) else None

    def is_an_addition(self, series: Series) -> bool:
        """True if the series seemed to replace another, but the stage gives that one too."""
        return self.replaced_by(series) in self._stream.series

    def current(self, name: str) -> Series | None:
        """This run's series for a name of the latest trusted run."""
        series = self._stream.series
        if name in series:
            return series[name]
        # In an imported run, a name that holds a path is hidden.
        if hidden := next((each for each in series.values() if hide_text(each.name) == name), None):
            return hidden
        lead = self._stream.lead(self._stream.kind_of(name))
        if lead and self.replaced_by(lead) == name:
            return lead
        return next((series[new] for new, old in self.former_names.items() if old[-1] == name and new in series), None)

    def dropped_peaks(self, trace: Trace, name: str) -> list[tuple[int, float]]:
        """The largest values of a loss that thinning dropped from the run's stored curve."""
        peaks = facts_of(trace).get("dropped_peaks", {})
        return [(step, value) for each in set(self._names(name)) for step, value in peaks.get(each, [])]

    def _names(self, name: str) -> list[str]:
        """The series' name now, its name in the latest trusted run, and then any names before that."""
        series = self._stream.series.get(name)
        latest_name = (series and self.replaced_by(series)) or name
        return [name, latest_name, hide_text(name), *self.former_names.get(latest_name, [])]

    def numbered_differently(self, trace: Trace, name: str) -> bool:
        """True if an older release read this series from the log, and gave its values other steps than it gets now."""
        series = self._stream.series.get(name)
        is_from_log = series.source == "log" if series else not name.startswith(PROBE_PREFIX)
        return self._stream.recounted and is_from_log and not facts_of(trace)

    def curves(self, traces: Sequence[Trace], name: str) -> list[Curve]:
        """The series' curve in each of the runs that has it."""
        names = self._names(name)
        kind = next((kind.value for kind in _MAIN_KINDS if self._latest.leads.get(kind.value) == names[1]), "")
        found = []
        for trace in traces:
            if self.numbered_differently(trace, name):
                continue
            curve = next((trace.curves[each] for each in names if each in trace.curves), None)
            lead = trace.leads.get(kind, PROBE_PREFIX)
            # Older releases stored no former names.
            if curve is None and lead not in self._latest.curves and PROBE_PREFIX not in lead + name:
                curve = trace.curves.get(lead)
            if curve and curve.steps:
                found.append(curve)
        return found
