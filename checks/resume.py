"""A resumed run starts at the next step and follows the run that it resumes."""

from bisect import bisect_right
from functools import partial
from math import isclose, isfinite
from statistics import fmean, median
from typing import Any

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.events.probe import Fingerprint
from farm.model.context import Ending
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.precision import Precision
from farm.series.stream import Listener, Series
from farm.util.text import show_names, show_number

_SMOOTHING = 5
# Loose enough for state that was saved in half precision.
_STATE_TOLERANCE = 0.01


class ResumeSettings(Settings):
    tolerance: float = Field(0.002, ge=0)
    """How far a value may be from the original's, as a share of it."""
    values: bool | None = None
    """Whether the losses must match the original's. True by default, except under `profile: rl`."""


class Resume(Check[ResumeSettings]):
    name = "resume"
    settings_model = ResumeSettings
    kinds = default_kinds = ("resume",)
    needs = ("steps", "loss", "fingerprints", "script_metrics")
    events = (Fingerprint,)
    order = 15
    looks_for = "a step or a value to compare with the run that it resumes"

    def start(self) -> None:
        self.repeats = self.stage.profile != "rl" if self.settings.values is None else self.settings.values
        self._not_restored: list[str] | None = None
        self._lr_was_saved = False
        self._comparisons: dict[str, _Comparison] = {}

    def original(self, series: Series) -> Curve | None:
        trace = self.context.original
        if trace is None or (self.stage.from_step is None and (series.probe or series.counted)):
            return None
        renamed = trace.leads.get(series.kind.value, "")
        return trace.curves.get(series.name) or (None if series.probe else trace.curves.get(renamed))

    def follow(self, series: Series) -> Listener | None:
        if not series.leads or series.kind not in (Kind.LOSS, Kind.EVAL_LOSS, Kind.LR, Kind.REWARD):
            return None
        self._comparisons[series.name] = _Comparison(self, series)
        return self._comparisons[series.name].add

    def on_event(self, now: Fingerprint) -> None:
        saved = self.context.original.facts.get("fingerprints", []) if self.context.original else []
        then = next((each for each in saved if (each["step"], each["world"]) == (now.step, now.world)), None)
        if then is None or now.lr is None or now.rank or now.step != self.stage.from_step:
            return
        if then["weights"] != now.weights:
            # This fails nothing yet, since the script may count steps differently. The losses will decide.
            self._not_restored = ["the weights"]
            return
        self.judged += 1
        optimizer = _unequal_state(then["optimizer"], now.optimizer)
        self._not_restored = [f"the optimizer ({optimizer})"] if optimizer else []
        self._lr_was_saved = then["lr"] is not None
        if self._lr_was_saved and not isclose(then["lr"], now.lr, rel_tol=max(self.settings.tolerance, 1e-6)):
            self._not_restored.append(f"the scheduler (the learning rate is {now.lr:.6g}, and was {then['lr']:.6g})")
        certain = bool(self._not_restored)
        other_data = None not in (then["inputs"], now.inputs) and then["inputs"] != now.inputs
        if other_data and self.repeats:
            self._not_restored.append("the data order (the first batch differs)")
        generators = [name for name, state in now.rng.items() if then["rng"].get(name, state) != state]
        if self.repeats and any(name.startswith("torch") for name in generators):
            self._not_restored.append(f"the RNG ({show_names(generators)})")
        if certain:
            message = f"at step {now.step + 1} the state differs from the original's{self.cause()}"
            self.fail(message, code="state-not-restored", step=now.step + 1)

    def cause(self, inferred: str = "") -> str:
        if self._not_restored:
            return f"; not restored: {' and '.join(self._not_restored)}"
        if self._not_restored is not None and self._lr_was_saved:
            return "; weights, optimizer and learning rate began equal, so by inference the data or RNG diverged later"
        return f"; by inference from the curve alone, {inferred}" if inferred else ""

    def finish(self, ending: Ending) -> None:
        if not ending.complete:
            return
        for comparison in self._comparisons.values():
            comparison.close()
        if self.stream.clock.step is None:
            self.fail("the resumed run made no step; expected it to go on from its checkpoint", code="no-steps")
        elif self.context.original is not None and not self.judged:
            message = f"the stage never gave {self.looks_for}; if its lines have no steps, set `from_step`"
            self.fail(message, code="nothing-judged")


def _unequal_state(then: dict[str, Any], now: dict[str, float]) -> str:
    if then and not any(now.values()) and any(then.values()):
        return "its state is empty"
    names = [name for name in then if not isclose(then[name], now.get(name, 0), rel_tol=_STATE_TOLERANCE)]
    return f"{show_names(names)} differ" if names else ""


class _Comparison:
    """Compares one series of the resumed run with the same series of the original."""

    def __init__(self, check: Resume, series: Series) -> None:
        self._check, self._series = check, series
        self._original = check.original(series)
        self._fail = partial(check.fail, series=series.name)
        self._precision = Precision(self._original.values if self._original else ())
        self._first: list[tuple[int, float]] = []
        self._step, self._overlap = -1, 0

    def add(self, step: int, value: float) -> None:
        if self._series.shadowed or not isfinite(value):
            return
        if step > self._step:
            if self._original and self._original.repeats and self._step >= 0:
                self._compare(self._step, self._series.curve.at(self._step))
            self._step = step
            if len(self._first) < _SMOOTHING:
                self._on_early_value(step, value)
            if self._original and not self._original.repeats:
                self._compare(step, value)

    def _on_early_value(self, step: int, value: float) -> None:
        self._first.append((step, value))
        series = self._series
        if len(self._first) <= 2 and series.kind is not Kind.EVAL_LOSS and not (series.probe or series.counted):
            self._judge_start()
        if len(self._first) == _SMOOTHING:
            self._judge_without_overlap()

    def _judge_start(self, last: bool = False) -> None:
        check, first, original = self._check, self._first[0][0], self._original
        from_step = check.stage.from_step
        if from_step is None:
            if original and len(original.steps) > 1 and first <= min(original.steps[0], 1):
                message = f"the resumed run starts over, at step {first}; expected it to go on from a checkpoint"
                self._fail(message, code="wrong-start", step=first, observed=first)
            return
        check.judged += 1
        intervals = [self._first[1][0] - first] if self._first[1:] else []
        if original and len(original.steps) > 1:
            later = original.steps[bisect_right(original.steps, from_step) :][:1]
            intervals += [later[0] - from_step] if later else [original.steps[-1] - original.steps[-2]]
        if first <= from_step or (intervals and (self._first[1:] or last) and first - from_step > max(intervals)):
            why = ", so it found no checkpoint or lost its step" if first <= 1 < from_step else ""
            message = f"the resumed run starts at step {first}{why}; expected step {from_step + 1}"
            self._fail(message, code="wrong-start", step=first, observed=first, expected=from_step + 1)

    def _compare(self, step: int, value: float | None) -> None:
        check, series = self._check, self._series
        expected = self._original.at(step) if self._original else None
        if expected is None or value is None or (series.kind is not Kind.LR and not check.repeats):
            return
        if series.kind is Kind.REWARD or self._averages_another_span(step):
            return
        leads = check.context.original.leads if check.context.original else {}
        if series.probe and not leads.get(series.kind.value, "probe/").startswith("probe/"):
            return
        check.judged += 1
        self._overlap += 1
        gap = abs(value - expected)
        floor = 0 if series.kind is Kind.LR else 1e-6
        if gap > max(check.settings.tolerance * abs(expected), 1.001 * self._precision.last_digit(expected), floor):
            off = f"{gap / abs(expected):.2%} off" if expected else "another value"
            what = f"{series.name} is {show_number(value)} at step {step}, and was {show_number(expected)}"
            allowed = f"where {check.settings.tolerance:.2%} is allowed{check.cause(self._likely_cause(value))}"
            message = f"{what} in the original: {off}, {allowed}"
            self._fail(message, code="differs-from-original", step=step, observed=value, expected=expected)

    def _averages_another_span(self, step: int) -> bool:
        """A sparse log may print the mean since its last line, which covers fewer steps just after a resume."""
        from_step, original = self._check.stage.from_step, self._original
        if self._series.kind is not Kind.LOSS or step != self._first[0][0] or not from_step or original is None:
            return False
        return original.at(from_step) is None and original.at(step - 1) is None and original.steps[0] < from_step

    def _likely_cause(self, value: float) -> str:
        if self._series.kind is Kind.LR:
            return "the scheduler was not restored"
        if self._overlap == 1 and self._original:
            start, then = self._original.values[0], self._original.at(self._step) or 0
            if abs(value - start) < abs(value - then):
                return "the weights were not restored"
            return "the data order, the RNG or some weights were not restored"
        return "the first step matched, so the optimizer or the scheduler was not restored, or runs do not repeat"

    def _judge_without_overlap(self) -> None:
        original, series = self._original, self._series
        if self._overlap or original is None or len(original.values) < 2 or self._first[0][0] <= original.steps[-1]:
            return
        span = max(1, min(_SMOOTHING, len(original.values) // 4))
        start, end = fmean(original.values[:span]), fmean(original.values[-span:])
        step, first = self._first[0]
        if series.kind is Kind.LR:
            start, end = original.values[0], original.values[-1]
            self._check.judged += 1
            if isclose(first, start, rel_tol=0.01) and not isclose(first, end, rel_tol=0.1):
                said = f"{series.name} is back at its first value, {first:.6g}, at step {step}"
                cause = self._check.cause("the scheduler was not restored")
                message = f"{said}; expected it to go on from {end:.6g}{cause}"
                self._fail(message, code="schedule-restarted", step=step, observed=first, expected=end)
        elif series.kind is not Kind.REWARD and self._check.repeats:
            self._check.judged += 1
            smoothed = fmean(value for _, value in self._first[:span])
            noise = median(abs(a - b) for a, b in zip(original.values, original.values[1:], strict=False))
            if abs(smoothed - start) < abs(smoothed - end) and smoothed - end > 2 * noise / span**0.5:
                said = f"{series.name} resumes at {smoothed:.6g} (smoothed) at step {step}"
                cause = self._check.cause("the weights were not restored")
                message = f"{said}, nearer the start of training, {start:.6g}, than its end, {end:.6g}{cause}"
                self._fail(message, code="loss-restarted", step=step, observed=smoothed, expected=end)

    def close(self) -> None:
        if not self._first or self._series.shadowed:
            return
        series = self._series
        if self._original and self._original.repeats:
            self._compare(self._step, series.curve.at(self._step))
        if len(self._first) == 1 and series.kind is not Kind.EVAL_LOSS and not (series.probe or series.counted):
            self._judge_start(last=True)
        if len(self._first) < _SMOOTHING:
            self._judge_without_overlap()
