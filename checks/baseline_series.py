"""Which series the `baseline` check watches, in which direction, and against which bands."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from farm.model.context import MIN_RUNS, Baseline
from farm.series.coverage import Expected
from farm.series.names import Direction, Kind, direction, is_score
from farm.series.stream import PROBE_PREFIX, Stream
from farm.series.trusted import TrustedSeries, facts_of

if TYPE_CHECKING:
    from farm.checks.baseline import BaselineSettings
    from farm.series.band import ToleranceFloor
    from farm.series.detector import BandDetector

LOSSES = (Kind.LOSS, Kind.EVAL_LOSS)
# The probe gives these at every optimizer update.
_UPDATES, _MEASURED_LOSS = "probe/lr", "probe/loss"
# A few noisy runs of a loss with fewer values than this give a band so wide that little leaves it.
_FEW_VALUES = 50


class WatchList:
    def __init__(self, settings: BaselineSettings, past: Baseline, stream: Stream, trusted: TrustedSeries) -> None:
        self._settings, self._past, self._stream, self._trusted = settings, past, stream, trusted

    def kind(self, name: str) -> Kind:
        return self._stream.kind_of(self._trusted.first_name(name))

    def good_direction(self, name: str, leads: bool = False) -> Direction | None:
        """Returns None for a series that is not judged in its own right."""
        kind, named, past_leads = self.kind(name), self._settings.metrics.get(name), self._past.recent[-1].leads
        if named is not None:
            return None if named == "off" else named
        if name.startswith(PROBE_PREFIX) and not past_leads.get(kind.value, PROBE_PREFIX).startswith(PROBE_PREFIX):
            return None
        if kind in (Kind.EVAL, Kind.EVAL_LOSS):
            return direction(self._trusted.first_name(name))
        if not (leads or name in past_leads.values() or name in self._trusted.former_names):
            return None
        if self._stream.family.rl:
            return "higher" if kind is Kind.REWARD else "both" if kind is Kind.LR else None
        return "lower" if kind is Kind.LOSS else "both" if kind in (Kind.GRAD_NORM, Kind.LR) else None

    def fills_gaps(self, name: str) -> bool:
        """True for the probe's loss where the script logs its own only now and then, such as once an epoch."""
        if name != _MEASURED_LOSS or name in self._settings.metrics or self._settings.rule != "band":
            return False
        latest = self._past.recent[-1]
        logged = latest.leads.get(Kind.LOSS.value, name)
        if not {logged, name} <= latest.curves.keys() or self.good_direction(logged) != "lower":
            return False
        values = len(latest.curves[logged].steps)
        return values < _FEW_VALUES and 2 * values <= len(latest.curves[name].steps)

    def detectors(self, name: str, good: Direction) -> list[BandDetector]:
        """The band of the recent runs comes first, and then any band that guards against creep."""
        # Imported here because NumPy and SciPy are slow to load, and only a stage with past runs needs them.
        from farm.series.band import learn_band
        from farm.series.detector import BandDetector, Side

        past, sigmas, floor = self._past, self._settings.sigmas, self._floor(name)
        curves_in = partial(self._trusted.curves, name=name)
        too_good = Side(slack=1.2, share=0.02 if floor.share else 0) if self.kind(name) in LOSSES else None
        above, below = None if good == "higher" else Side(), too_good if good == "lower" else Side()
        recent, anchor = curves_in(past.recent), curves_in(past.anchor)
        earlier = curves_in(past.earlier)[: max(0, 10 - len(recent))]
        accepted = curves_in([past.accepted] if past.accepted else [])
        reach = accepted[0].steps[-1] if accepted else -1
        learn = partial(learn_band, spreads=[recent, earlier], tolerance_floor=floor, reach=reach)
        band = learn(recent, sigmas=sigmas)
        detectors = [BandDetector(band, above, below)] if band else []
        if detectors and len(recent) > MIN_RUNS:
            # Creep widens the recent runs' spread as fast as it moves them, so their trend is taken out.
            creep = learn(anchor, sigmas=sigmas + 0.5, detrend=True)
            detectors += [BandDetector(creep, above, None if good == "lower" else below)] if creep else []
        return detectors

    def _floor(self, name: str) -> ToleranceFloor:
        from farm.series.band import ToleranceFloor

        kind, tolerance = self.kind(name), self._settings.tolerance
        if self.fills_gaps(name):
            # Float noise moves one batch's loss far more than it moves the mean that the script may be logging.
            return ToleranceFloor(max(0.05, tolerance or 0), 0.01)
        if kind is Kind.GRAD_NORM:
            floor = ToleranceFloor(0.05, 2e-4, logarithmic=True)
        elif kind is Kind.LR:
            floor = ToleranceFloor(0.005, 1e-6, last_digit=False)
        else:
            floor = ToleranceFloor(0.0018 if kind in LOSSES else 0.004, 2e-4)
        return floor if tolerance is None else replace(floor, share=tolerance)

    def expected(self, from_step: int | None) -> list[Expected]:
        """The series that this run must give, since its trusted runs did."""
        runs, latest = self._past.recent, self._past.recent[-1]
        kinds = ("reward", "loss") if self._stream.family.rl else ("loss", "eval_loss")
        main = next((latest.leads[kind] for kind in kinds if kind in latest.leads), None)
        expected = []
        for name in sorted(latest.curves, key=lambda name: name != main):
            sets_length, good = name in (main, _UPDATES), self.good_direction(name)
            # An older release may have taken a stray number for a metric.
            is_stray = good == "both" and self.kind(name) is Kind.EVAL and not facts_of(latest)
            # A score that is logged much less often than the loss comes from an evaluation.
            is_rare = main in latest.curves and 2 * len(latest.curves[name].steps) < len(latest.curves[main].steps)
            is_judged = (good and not is_stray) or (is_rare and is_score(name) and facts_of(latest))
            is_wanted = (sets_length or is_judged) and self._settings.metrics.get(name) != "off"
            if is_wanted and len(self._trusted.curves(runs[-MIN_RUNS:], name)) == len(runs[-MIN_RUNS:]):
                curves = self._trusted.curves(runs, name)
                # An accepted run that all later ones outlast was stopped part-way, and says nothing of the length.
                if self._past.accepted and curves[0].steps[-1] < min((c.steps[-1] for c in curves[1:]), default=0):
                    del curves[0]
                expected.append(Expected(name, curves, sets_length, from_step))
        return expected
