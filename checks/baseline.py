"""The run shows all that its trusted past runs did, and stays inside the band that they span."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import exp, inf, isfinite
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.checks.drift import LEAST_SHARE, warn_of_series_drift
from farm.events import Blank, Metrics
from farm.model.context import MIN_RUNS, Ending
from farm.model.curve import Curve
from farm.model.verdict import Finding
from farm.series.coverage import Coverage, Expected, Shortfall
from farm.series.names import Direction, Kind, direction, is_score
from farm.series.outliers import ConstantWatch, SpikeLimit, may_be_thinned, peaks_among
from farm.series.stream import PROBE_PREFIX, Listener, Series
from farm.series.trusted import TrustedSeries, facts_of
from farm.util.errors import did_you_mean
from farm.util.text import plural, show_names, show_number

if TYPE_CHECKING:
    from farm.series.detector import BandDetector, Departure

_LOSSES = (Kind.LOSS, Kind.EVAL_LOSS)
# The probe gives this at every optimizer update.
_UPDATES = "probe/lr"
_MAX_WATCHED = 64
_MATCHED_BY_ORDER = ". Its values have no steps and are matched by order, so logging more or less often does this too"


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
    drift: bool = True
    """Warn if a loss, a score or a reward has got worse over many runs."""


class BaselineCheck(Check[BaselineSettings]):
    name = "baseline"
    settings_model = BaselineSettings
    history_codes = ("*",)
    default_kinds = ("train", "resume")
    needs = ("past-runs", "steps", "loss", "grad_norm", "script_metrics")
    events = (Metrics, Blank)
    order = 55
    looks_for = "a series that its past runs have too"

    @classmethod
    def signature(cls, finding: Finding) -> object:
        """One fault may show first in the loss or in the norm, so all findings count as the same."""
        return None

    def start(self) -> None:
        self._watched: dict[str, tuple[Series, list[BandDetector]]] = {}
        self._loss_listeners: dict[str, Listener] = {}
        self._constants: dict[str, ConstantWatch] = {}
        self._past = self.context.baseline
        self._trusted = TrustedSeries(self._past, self.stream)
        self._has_baseline = len(self._past.recent) >= MIN_RUNS or self._past.accepted is not None
        self._coverage: Coverage | None = None
        self._blanks: set[str] = set()

    def _kind(self, name: str) -> Kind:
        return self.stream.kind_of(self._trusted.first_name(name))

    def _good_direction(self, name: str, leads: bool = False) -> Direction | None:
        """Returns None for a series that is not judged."""
        kind, named, past_leads = self._kind(name), self.settings.metrics.get(name), self._past.recent[-1].leads
        if named is not None:
            return None if named == "off" else named
        if name.startswith(PROBE_PREFIX) and not past_leads.get(kind.value, PROBE_PREFIX).startswith(PROBE_PREFIX):
            return None
        if kind in (Kind.EVAL, Kind.EVAL_LOSS):
            return direction(self._trusted.first_name(name))
        if not (leads or name in past_leads.values() or name in self._trusted.former_names):
            return None
        if self.stream.family.rl:
            return "higher" if kind is Kind.REWARD else "both" if kind is Kind.LR else None
        return "lower" if kind is Kind.LOSS else "both" if kind in (Kind.GRAD_NORM, Kind.LR) else None

    def follow(self, series: Series) -> Listener | None:
        name, kind = series.name, self._kind(series.name)
        self._watched.pop(name, None)
        self._loss_listeners.pop(name, None)
        good = self._good_direction(name, series.leads) if self._past.recent else None
        if good is None or (len(self._watched) >= _MAX_WATCHED and not series.leads):
            return None
        detectors = self._detectors(name, good) if self.settings.rule == "band" else []
        self._watched[name] = series, detectors
        curves = self._trusted.curves(self._past.recent, name)
        has_baseline = len(curves) >= MIN_RUNS or bool(curves and self._past.accepted)
        judge_loss = self._loss_listener(series, curves) if has_baseline and kind in _LOSSES else None
        repeats = any(curve.repeats for curve in curves)

        def add(step: int, value: float) -> None:
            if self._trusted.is_an_addition(series):
                return
            if not isfinite(value) and detectors and not self._finite_judges(series):
                message = f"{name} is {show_number(value)} at step {step}; expected a number, as in past runs"
                self.fail(message, code="not-finite", step=step, series=name, observed=value)
            elif isfinite(value):
                if judge_loss:
                    judge_loss(step, value)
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

        if judge_loss:
            self._loss_listeners[name] = judge_loss
        return add_the_step_before if repeats else add

    def _finite_judges(self, series: Series) -> bool:
        """True if the `finite` check decides whether the series may be NaN."""
        is_the_reward = series.kind is Kind.REWARD and series.leads and bool(self.stream.family.rl)
        return is_the_reward or series.kind in (*_LOSSES, Kind.GRAD_NORM)

    def _loss_listener(self, series: Series, curves: list[Curve]) -> Listener:
        """Judges a loss for what a band clips away or is too wide to see."""
        name, traces = series.name, [*self._past.anchor, *self._past.recent]
        dropped = [point for trace in traces for point in self._trusted.dropped_peaks(trace, name)]
        limit = SpikeLimit(self._trusted.curves(traces, name), dropped)
        # An older release did not store the spikes that thinning dropped.
        is_certain = not may_be_thinned(curves[-1]) or all(map(facts_of, self._past.recent[-MIN_RUNS:]))
        # An accepted run that was stopped part-way says nothing of later steps.
        known_until = inf if len(curves) >= MIN_RUNS else max(curve.steps[-1] for curve in curves)
        constant = self._constants[name] = ConstantWatch(curves)

        def add(step: int, value: float) -> None:
            if step <= known_until and abs(value) > (allowed := limit.at(step)):
                peak, when = limit.describe(value)
                (self.fail if is_certain else self.warn)(
                    f"{name} is {show_number(value)} at step {step}; no trusted run had such a value{when}, and the "
                    f"largest was {show_number(peak)}",
                    code="spike",
                    step=step,
                    series=name,
                    observed=value,
                    expected=[-allowed, allowed],
                )
            elif constant.add(step, value):
                self._fail_constant(name, step, value)

        return add

    def _fail_constant(self, name: str, step: int, value: float) -> None:
        message = (
            f"{name} has been exactly {show_number(value)} since step {self._constants[name].since}, like a "
            "placeholder; expected it to go on changing, as in its trusted runs"
        )
        self.fail(message, code="constant", step=step, series=name, observed=value)

    def _detectors(self, name: str, good: Direction) -> list[BandDetector]:
        # Imported here because NumPy and SciPy are slow to load, and only a stage with past runs needs them.
        from farm.series.band import ToleranceFloor, learn_band
        from farm.series.detector import BandDetector, Side

        past, tolerance, sigmas = self._past, self.settings.tolerance, self.settings.sigmas
        kind, curves_in = self._kind(name), partial(self._trusted.curves, name=name)
        if kind is Kind.GRAD_NORM:
            floor = ToleranceFloor(0.05, 2e-4, logarithmic=True)
        elif kind is Kind.LR:
            floor = ToleranceFloor(0.005, 1e-6, last_digit=False)
        else:
            floor = ToleranceFloor(0.0018 if kind in _LOSSES else 0.004, 2e-4)
        if tolerance is not None:
            floor = replace(floor, share=tolerance)
        too_good = Side(slack=1.2, share=0 if tolerance == 0 else 0.02) if kind in _LOSSES else None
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

    def _fail_outside(self, series: Series, detector: BandDetector, found: Departure) -> None:
        creep = detector is not self._watched[series.name][1][0]
        against = "the last accepted level" if creep else f"its baseline of {plural(detector.band.runs, 'run')}"
        side = "above" if found.value > found.expected else "below"
        amount = f"{abs(found.share):.2%} " if 0 < abs(found.share) < 1000 else ""
        over = f" over its last {found.values} values" if found.values > 1 else ""
        remark = ": implausibly good" if side == "below" and series.kind in _LOSSES else ""
        doubt = _MATCHED_BY_ORDER if series.counted else ""
        self.fail(
            f"{series.name} {'has crept' if creep else 'is'} {amount}{side} {against}{over}{remark}; at step "
            f"{found.step} it is {show_number(found.value)}, expected {show_number(found.expected)} "
            f"± {found.allowed:.2g}{doubt}",
            code="above-band" if side == "above" else "below-band",
            step=found.step,
            series=series.name,
            observed=found.value,
            expected=found.bounds,
        )
        if creep and self.failed and self.settings.drift:
            # The stage fails anyway, so even a small drift is worth telling: it shows where the creep began.
            warn_of_series_drift(self, series, 1 if side == "above" else -1, LEAST_SHARE / 5, ended=False)

    def _judge_drift(self, series: Series) -> None:
        good, settings = self._good_direction(series.name, series.leads), self.settings
        if settings.drift and good in ("lower", "higher") and not self.failed and not self.untrusted:
            usual = LEAST_SHARE if self._kind(series.name) in _LOSSES else 2 * LEAST_SHARE
            least = settings.allowance if settings.rule == "envelope" else settings.tolerance or 0
            warn_of_series_drift(self, series, 1 if good == "lower" else -1, max(usual, least))

    def on_event(self, event: Metrics | Blank) -> None:
        if isinstance(event, Blank):
            self._blanks.add(event.name)
        elif self._has_baseline:
            self._coverage = self._coverage or self._new_coverage()
            if shortfall := self._coverage.on_metrics(event):
                self._report_shortfall(shortfall)

    def _new_coverage(self) -> Coverage:
        runs, latest = self._past.recent, self._past.recent[-1]
        kinds = ("reward", "loss") if self.stream.family.rl else ("loss", "eval_loss")
        main = next((latest.leads[kind] for kind in kinds if kind in latest.leads), None)
        expected = []
        for name in sorted(latest.curves, key=lambda name: name != main):
            sets_length, good = name in (main, _UPDATES), self._good_direction(name)
            # An older release may have taken a stray number for a metric.
            is_stray = good == "both" and self._kind(name) is Kind.EVAL and not facts_of(latest)
            # A score that is logged much less often than the loss comes from an evaluation.
            is_rare = main in latest.curves and 2 * len(latest.curves[name].steps) < len(latest.curves[main].steps)
            is_judged = (good and not is_stray) or (is_rare and is_score(name) and facts_of(latest))
            is_wanted = (sets_length or is_judged) and self.settings.metrics.get(name) != "off"
            if is_wanted and len(self._trusted.curves(runs[-MIN_RUNS:], name)) == len(runs[-MIN_RUNS:]):
                curves = self._trusted.curves(runs, name)
                # An accepted run that all later ones outlast was stopped part-way, and says nothing of the length.
                if self._past.accepted and curves[0].steps[-1] < min((c.steps[-1] for c in curves[1:]), default=0):
                    del curves[0]
                expected.append(Expected(name, curves, sets_length, self.stage.from_step))
        return Coverage(self.stage, self.stream, expected, self._trusted.current)

    def _judge_coverage(self, ending: Ending) -> None:
        coverage = self._new_coverage()
        for name in coverage.names:
            if name not in self.stream.series and (new := self._trusted.current(name) or self._find_renamed(name)):
                self._trusted.note_rename(name, new.name)
        for shortfall in coverage.at_end(ending, list(map(facts_of, self._past.recent)), self._all_blanks()):
            self._report_shortfall(shortfall)

    def _all_blanks(self) -> set[str]:
        return self._blanks.union(self.stream.first_placeholder)

    def _find_renamed(self, name: str) -> Series | None:
        """Looks among the new series for one that has the values that this name used to have."""
        if name.startswith(PROBE_PREFIX):
            return None
        trusted, kind = self._trusted, self._kind(name)
        new = [each for each in self.stream.series.values() if trusted.is_new(each)]
        for series in sorted(new, key=lambda each: each.kind is not kind)[:_MAX_WATCHED]:
            if series.name in trusted.former_names:
                continue
            # Under a name of the same kind, a metric may also have got better.
            is_alike = series.kind is kind and direction(series.name) == direction(name)
            detectors = self._detectors(name, (is_alike and self._good_direction(name)) or "both")
            if detectors[0].fits(series.curve) if detectors else is_alike:
                return series
        return None

    def _report_shortfall(self, found: Shortfall) -> None:
        self.untrusted = self.untrusted or found.message
        if self._has_baseline and not found.is_excused:
            step, expected = found.step, found.expected
            self.fail(found.message, code=found.code, series=found.series, step=step, observed=step, expected=expected)

    def finish(self, ending: Ending) -> None:
        for series, detectors in self._watched.values():
            if ending.complete and series.curve.steps and not self._trusted.is_an_addition(series):
                self._judge_end(series, detectors)
            self.judged += detectors[0].compared if detectors else 0
        names, runs = self.stream.series, len(self._past.recent)
        for name, good in self.settings.metrics.items():
            if ending.complete and good != "off" and name not in names:
                message = f"the stage never gave {name!r}, named under `baseline`{did_you_mean(name, names)}"
                self.fail(message, code="series-missing", series=name)
        if ending.complete and self._past.recent:
            self._judge_coverage(ending)
            for series, _ in self._watched.values():
                self._judge_drift(series)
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
        lost = [leads[kind.value] for kind in kinds if kind.value in leads and not self.stream.lead(kind)]
        gone = [name for name in lost if not self._trusted.current(name)]
        return [f"past runs gave {show_names(gone)}, and this one does not"] * bool(gone)

    def _judge_end(self, series: Series, detectors: list[BandDetector]) -> None:
        step, value = series.curve.steps[-1], series.curve.values[-1]
        if judge_loss := self._loss_listeners.get(series.name):
            judge_loss(step, value)
            if self._constants[series.name].ends_on_placeholder():
                self._fail_constant(series.name, step, value)
        for detector in detectors:
            # A lone value, such as a final score, is compared whatever step it came at.
            at = detector.band.steps[0] if len(detector.band.steps) == 1 == len(series.curve.steps) else step
            if departure := detector.add(at, value) or detector.close():
                self._fail_outside(series, detector, departure)
        finals = [curve.values[-1] for curve in self._trusted.curves(self._past.recent, series.name)]
        good = self._good_direction(series.name, series.leads)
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

    def remember(self) -> dict[str, Any]:
        series = self.stream.series
        losses = [each for each in series.values() if self._kind(each.name) in _LOSSES]
        peaks = {
            each.name: peaks_among(dropped, each.curve) for each in losses if (dropped := each.recorder.extremes())
        }
        return {
            "steps": self.stage.steps,
            "exit_after": self.stage.exit_after,
            "former_names": {name: old for name, old in self._trusted.former_names.items() if name in series},
            "dropped_peaks": peaks,
            "blanks": sorted(self._all_blanks()),
        }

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
