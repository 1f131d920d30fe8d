"""The run shows all that its trusted past runs did, and stays inside the band that they span."""

from __future__ import annotations

from math import exp, inf, isfinite
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.checks.baseline_series import LOSSES, WatchList
from farm.checks.drift import LEAST_SHARE, warn_of_series_drift
from farm.events import Blank, Metrics
from farm.model.context import MIN_RUNS, Ending
from farm.model.curve import Curve
from farm.model.verdict import Finding
from farm.series.coverage import Coverage, Shortfall
from farm.series.names import Kind, direction
from farm.series.outliers import ConstantWatch, SpikeLimit, may_be_thinned, peaks_among
from farm.series.stream import PROBE_PREFIX, Listener, Series
from farm.series.trusted import TrustedSeries, facts_of
from farm.util.errors import did_you_mean
from farm.util.text import plural, show_names, show_number

if TYPE_CHECKING:
    from farm.series.detector import BandDetector, Departure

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
        self._list = WatchList(self.settings, self._past, self.stream, self._trusted)
        self._has_baseline = len(self._past.recent) >= MIN_RUNS or self._past.accepted is not None
        self._coverage: Coverage | None = None
        self._blanks: set[str] = set()

    def follow(self, series: Series) -> Listener | None:
        name, kind = series.name, self._list.kind(series.name)
        self._watched.pop(name, None)
        self._loss_listeners.pop(name, None)
        if not self._past.recent:
            return None
        good = "lower" if self._list.fills_gaps(name) else self._list.good_direction(name, series.leads)
        if good is None or (len(self._watched) >= _MAX_WATCHED and not series.leads):
            return None
        detectors = self._list.detectors(name, good) if self.settings.rule == "band" else []
        self._watched[name] = series, detectors
        curves = self._trusted.curves(self._past.recent, name)
        has_baseline = len(curves) >= MIN_RUNS or bool(curves and self._past.accepted)
        judge_loss = self._loss_listener(series, curves) if has_baseline and kind in LOSSES else None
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
        return is_the_reward or series.kind in (*LOSSES, Kind.GRAD_NORM)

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

    def _fail_outside(self, series: Series, detector: BandDetector, found: Departure) -> None:
        creep = detector is not self._watched[series.name][1][0]
        against = "the last accepted level" if creep else f"its baseline of {plural(detector.band.runs, 'run')}"
        side = "above" if found.value > found.expected else "below"
        amount = f"{abs(found.share):.2%} " if 0 < abs(found.share) < 1000 else ""
        over = f" over its last {found.values} values" if found.values > 1 else ""
        remark = ": implausibly good" if side == "below" and series.kind in LOSSES else ""
        doubt = _MATCHED_BY_ORDER if series.counted else ""
        is_inside = found.bounds[0] <= found.value <= found.bounds[1]
        limit = ", and only the mean is too far off" if is_inside else f" ± {found.allowed:.2g}"
        self.fail(
            f"{series.name} {'has crept' if creep else 'is'} {amount}{side} {against}{over}{remark}; at step "
            f"{found.step} it is {show_number(found.value)}, expected {show_number(found.expected)}{limit}{doubt}",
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
        good, settings = self._list.good_direction(series.name, series.leads), self.settings
        if settings.drift and good in ("lower", "higher") and not self.failed and not self.untrusted:
            usual = LEAST_SHARE if self._list.kind(series.name) in LOSSES else 2 * LEAST_SHARE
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
        return Coverage(self.stage, self.stream, self._list.expected(self.stage.from_step), self._trusted.current)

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
        trusted, kind = self._trusted, self._list.kind(name)
        new = [each for each in self.stream.series.values() if trusted.is_new(each)]
        for series in sorted(new, key=lambda each: each.kind is not kind)[:_MAX_WATCHED]:
            if series.name in trusted.former_names:
                continue
            # Under a name of the same kind, a metric may also have got better.
            is_alike = series.kind is kind and direction(series.name) == direction(name)
            detectors = self._list.detectors(name, (is_alike and self._list.good_direction(name)) or "both")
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
        kinds = (*LOSSES, Kind.EVAL, Kind.GRAD_NORM, Kind.LR)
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
        good = self._list.good_direction(series.name, series.leads)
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
        losses = [each for each in series.values() if self._list.kind(each.name) in LOSSES]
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
