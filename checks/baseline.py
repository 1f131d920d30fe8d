"""The run stays inside the band that its trusted past runs span."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import exp, isfinite
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.model.context import MIN_RUNS, Ending, Trace
from farm.model.curve import Curve
from farm.model.verdict import Finding
from farm.series.names import Direction, Kind, direction
from farm.series.stream import Listener, Series
from farm.util.errors import did_you_mean
from farm.util.text import plural, show_names, show_number

if TYPE_CHECKING:
    from farm.series.detector import BandDetector, Departure

_LOSSES = (Kind.LOSS, Kind.EVAL_LOSS)
_MAIN_KINDS = (*_LOSSES, Kind.GRAD_NORM, Kind.LR)
_MAX_WATCHED = 64


class BaselineSettings(Settings):
    metrics: dict[str, Literal["higher", "lower", "both", "off"]] = {}
    """More metrics to watch, each with its good direction. `both` fails on any change; `off` skips the metric."""
    rule: Literal["band", "envelope"] = "band"
    """`envelope` compares only the final value, with the worst final value of the last ten runs."""
    allowance: float = Field(0.05, ge=0)
    """Under `envelope`, how much worse the final value may be, as a share of the worst one."""
    tolerance: float | None = Field(None, ge=0)
    """A change up to this share of the value always passes."""
    sigmas: float = Field(3.5, gt=0, le=8)
    """The width of the band, as a number of standard deviations of a normal distribution."""


class BaselineCheck(Check[BaselineSettings]):
    name = "baseline"
    settings_model = BaselineSettings
    history_codes = ("*",)
    default_kinds = ("train", "resume")
    needs = ("past-runs", "steps", "loss", "grad_norm", "script_metrics")
    order = 55
    looks_for = "a series that its past runs have too"

    @classmethod
    def signature(cls, finding: Finding) -> object:
        """One fault may show first in the loss or in the norm, so all findings count as the same."""
        return None

    def start(self) -> None:
        self._watched: dict[str, tuple[Series, list[BandDetector]]] = {}
        self._past = self.context.baseline

    def _good_direction(self, series: Series) -> Direction | None:
        kind, named = series.kind, self.settings.metrics.get(series.name)
        if named is not None:
            return None if named == "off" else named
        if series.probe and not self._past.recent[-1].leads.get(kind.value, "probe/").startswith("probe/"):
            return None
        if kind in (Kind.EVAL, Kind.EVAL_LOSS):
            return direction(series.name)
        if not series.leads:
            return None
        if self.stream.family.rl:
            return "higher" if kind is Kind.REWARD else "both" if kind is Kind.LR else None
        return "lower" if kind is Kind.LOSS else "both" if kind in (Kind.GRAD_NORM, Kind.LR) else None

    def _curves(self, traces: Sequence[Trace], series: Series) -> list[Curve]:
        curves = []
        for trace in traces:
            curve = trace.curves.get(series.name)
            renamed = trace.leads.get(series.kind.value, "probe/")
            if curve is None and series.leads and not series.probe and series.kind in _MAIN_KINDS:
                curve = None if renamed.startswith("probe/") else trace.curves.get(renamed)
            if curve and curve.steps:
                curves.append(curve)
        return curves

    def follow(self, series: Series) -> Listener | None:
        self._watched.pop(series.name, None)
        good = self._good_direction(series) if self._past.recent else None
        if good is None or (len(self._watched) >= _MAX_WATCHED and not series.leads):
            return None
        detectors = self._detectors(series, good) if self.settings.rule == "band" else []
        self._watched[series.name] = series, detectors
        repeats = any(curve.repeats for curve in self._curves(self._past.recent, series))

        def add(step: int, value: float) -> None:
            if not isfinite(value) and series.kind not in (*_LOSSES, Kind.GRAD_NORM):
                message = f"{series.name} is {show_number(value)} at step {step}; expected a number, as in past runs"
                self.fail(message, code="not-finite", step=step, series=series.name, observed=value)
            elif isfinite(value):
                for detector in detectors:
                    # A value that is also outside the first band is a jump, and must not be reported as creep.
                    departure = detector.add(step, value)
                    if departure and (detector is detectors[0] or not detectors[0].outside):
                        self._fail_outside(series, detector, departure)

        def add_the_step_before(step: int, value: float) -> None:
            """The previous step's mean over ranks or micro-batches is complete only once the next step begins."""
            curve = series.curve
            if len(curve.steps) > 1:
                add(curve.steps[-2], curve.values[-2])

        return None if not detectors else add_the_step_before if repeats else add

    def _detectors(self, series: Series, good: Direction) -> list[BandDetector]:
        # Imported here because NumPy and SciPy are slow to load, and only a stage with past runs needs them.
        from farm.series.band import ToleranceFloor, learn_band
        from farm.series.detector import BandDetector, Side

        past, tolerance, sigmas = self._past, self.settings.tolerance, self.settings.sigmas
        if series.kind is Kind.GRAD_NORM:
            floor = ToleranceFloor(0.05, 2e-4, logarithmic=True)
        elif series.kind is Kind.LR:
            floor = ToleranceFloor(0.005, 1e-6, last_digit=False)
        else:
            floor = ToleranceFloor(0.0018 if series.kind in _LOSSES else 0.004, 2e-4)
        if tolerance is not None:
            floor = replace(floor, share=tolerance)
        too_good = Side(slack=1.2, share=0 if tolerance == 0 else 0.02) if series.kind in _LOSSES else None
        above, below = None if good == "higher" else Side(), too_good if good == "lower" else Side()
        recent, anchor = self._curves(past.recent, series), self._curves(past.anchor, series)
        earlier = self._curves(past.earlier, series)[: max(0, 10 - len(recent))]
        accepted = self._curves([past.accepted] if past.accepted else [], series)
        reach = accepted[0].steps[-1] if accepted else -1
        learn = partial(learn_band, spreads=[recent, earlier], tolerance_floor=floor, reach=reach)
        band = learn(recent, sigmas=sigmas)
        detectors = [BandDetector(band, above, below)] if band else []
        if detectors and len(recent) > MIN_RUNS:
            # Creep widens the recent runs' spread as fast as it moves them, so their trend is taken out.
            creep = learn(anchor, sigmas=sigmas + 0.5, detrend=True)
            detectors += [BandDetector(creep, above, None if good == "lower" else below)] if creep else []
        return detectors

    def _fail_outside(self, series: Series, detector: BandDetector, found: Departure) -> None:
        creep = detector is not self._watched[series.name][1][0]
        against = "the last accepted level" if creep else f"its baseline of {plural(detector.band.runs, 'run')}"
        side = "above" if found.value > found.expected else "below"
        amount = f"{abs(found.share):.2%} " if 0 < abs(found.share) < 1000 else ""
        over = f" over its last {found.values} values" if found.values > 1 else ""
        remark = ": implausibly good" if side == "below" and series.kind in _LOSSES else ""
        self.fail(
            f"{series.name} {'has crept' if creep else 'is'} {amount}{side} {against}{over}{remark}; at step "
            f"{found.step} it is {show_number(found.value)}, expected {show_number(found.expected)} "
            f"± {found.allowed:.2g}",
            code="above-band" if side == "above" else "below-band",
            step=found.step,
            series=series.name,
            observed=found.value,
            expected=found.bounds,
        )

    def finish(self, ending: Ending) -> None:
        for series, detectors in self._watched.values():
            if ending.complete and series.curve.steps:
                self._judge_end(series, detectors)
            self.judged += detectors[0].compared if detectors else 0
        names, runs = self.stream.series, len(self._past.recent)
        for name, good in self.settings.metrics.items():
            if ending.complete and good != "off" and name not in names:
                message = f"the stage never gave {name!r}, named under `baseline`{did_you_mean(name, names)}"
                self.fail(message, code="series-missing", series=name)
        if not self.judged:
            self.learning = True
            too_few = f"{runs} of {MIN_RUNS} runs so far"
            self.note = too_few if runs < MIN_RUNS else "no series has steps in common with enough past runs"
        elif ending.complete:
            self.note = "; ".join([*self._note_unjudged_steps(), *self._note_lost_series()])

    def _note_unjudged_steps(self) -> list[str]:
        loss = self.stream.lead(Kind.LOSS) or self.stream.lead(Kind.EVAL_LOSS)
        detectors = self._watched.get(loss.name, (loss, []))[1] if loss else []
        if loss is None or not detectors:
            return []
        known, reached = detectors[0].band.steps[-1], loss.last_step
        if reached > 1.1 * known:
            return [f"steps after {known} were not judged, and will be once {MIN_RUNS} trusted runs have reached them"]
        return [f"past runs reach step {known}, and this one ends at {reached}"] * (known > 1.1 * reached)

    def _note_lost_series(self) -> list[str]:
        leads = self._past.recent[-1].leads
        kinds = (*_LOSSES, Kind.EVAL, Kind.GRAD_NORM, Kind.LR)
        gone = [leads[kind.value] for kind in kinds if kind.value in leads and not self.stream.lead(kind)]
        return [f"past runs gave {show_names(gone)}, and this one does not"] * bool(gone)

    def _judge_end(self, series: Series, detectors: list[BandDetector]) -> None:
        step, value = series.curve.steps[-1], series.curve.values[-1]
        for detector in detectors:
            # A lone value, such as a final score, is compared whatever step it came at.
            at = detector.band.steps[0] if len(detector.band.steps) == 1 == len(series.curve.steps) else step
            if departure := detector.add(at, value) or detector.close():
                self._fail_outside(series, detector, departure)
        finals = [curve.values[-1] for curve in self._curves(self._past.recent, series)]
        good = self._good_direction(series)
        unnamed = good == "both" and series.name not in self.settings.metrics
        if self.settings.rule != "envelope" or unnamed or len(finals) < (1 if self._past.accepted else MIN_RUNS):
            return
        self.judged += 1
        for worst, sign, word in ((max(finals), 1, "lower"), (min(finals), -1, "higher")):
            limit = worst + sign * self.settings.allowance * (abs(worst) or max(map(abs, finals)))
            if good in (word, "both") and sign * (value - limit) > 0:
                self.fail(
                    f"{series.name} ends at {show_number(value)} at step {step}; expected at "
                    f"{'most' if sign > 0 else 'least'} {show_number(limit)}, which is the worst of the last "
                    f"{len(finals)} runs with a {self.settings.allowance:.0%} allowance",
                    code="outside-envelope",
                    step=step,
                    series=series.name,
                    observed=value,
                    expected=[None, limit] if sign > 0 else [limit, None],
                )

    def chart(self) -> dict[str, dict[str, list[float]]]:
        charts = {}
        for name, (_, detectors) in self._watched.items():
            for band in [detector.band for detector in detectors[:1]]:
                kept = range(0, len(band.steps), len(band.steps) // 400 + 1)
                edges = {
                    edge: [band.centre[index] + sign * max(band.limit[index], band.floor[index]) for index in kept]
                    for edge, sign in (("low", -1), ("high", 1))
                }
                if band.logarithmic:
                    edges = {edge: [exp(min(value, 700)) for value in values] for edge, values in edges.items()}
                charts[name] = {"steps": [float(band.steps[index]) for index in kept], **edges}
        return charts
