"""A resumed run goes on from its checkpoint and follows the run that it resumes."""

from collections.abc import Iterator
from math import isclose
from typing import Any

from pydantic import Field

from farm.checks.base import Check, Settings
from farm.checks.resume_curves import SMOOTHING, Comparison, Landing, Pair
from farm.checks.resume_start import Start, extra_updates, start_after_update, start_by_curve, start_without_original
from farm.checks.resume_state import Checkpoints, Restored, are_other_weights
from farm.events import Tick
from farm.events.probe import Fingerprint
from farm.model.context import Ending, Trace
from farm.model.curve import Curve
from farm.series.names import Kind
from farm.series.noise import allowed_eval_rise, noise_between
from farm.series.numbering import Numbering
from farm.series.stream import PROBE_PREFIX, Listener, Series
from farm.util.text import plural, show_number

_KINDS = (Kind.LR, Kind.LOSS, Kind.EVAL_LOSS, Kind.REWARD)
# The probe's events and the log's lines arrive apart. Each waits this many ticks for the other.
_PATIENCE = 3
_STEPS_THAT_SHOW_A_MATCH = 3


class ResumeSettings(Settings):
    tolerance: float = Field(0.002, ge=0)
    """How far a value may be from the original's, as a share of it."""
    values: bool | None = None
    """Whether the losses must match the original's. True by default, except in an RL run."""
    exact: bool | None = None
    """True if other batches or random numbers must fail the resume. False if they are expected, probe or no probe."""


class Resume(Check[ResumeSettings]):
    name = "resume"
    settings_model = ResumeSettings
    kinds = default_kinds = ("resume",)
    needs = ("steps", "loss", "fingerprints", "saves", "script_metrics")
    events = (Fingerprint, Tick)
    order = 15
    looks_for = "a step or a value to compare with the run that it resumes"

    def start(self) -> None:
        self._original = self.context.original or Trace()
        self._fingerprints = [Fingerprint(**each) for each in self._original.facts.get("fingerprints", [])]
        self._checkpoints = Checkpoints(self._fingerprints, self.stage.from_step)
        self._origin = self.stage.from_step or 0
        self._fingerprint: Fingerprint | None = None
        self._found: Fingerprint | None = None
        self._state: Restored | None = None
        self._start: Start | None = None
        """None until enough has arrived to align the two runs."""
        self._printed: Numbering | None = None
        self._ticks = 0
        self._comparisons: dict[tuple[Kind, bool], Comparison] = {}
        self._landed: set[Kind] = set()
        self._eval_mismatch: tuple[Comparison, Pair] | None = None
        self._exact: bool | None = None

    @property
    def _compares_losses(self) -> bool:
        return not self.stream.family.rl if self.settings.values is None else self.settings.values

    def follow(self, series: Series) -> Listener | None:
        is_main = series.leads or series.name in self._original.leads.values()
        return (lambda *_: self._advance(ended=False)) if is_main and series.kind in _KINDS else None

    def on_event(self, event: Fingerprint | Tick) -> None:
        if isinstance(event, Tick):
            if self._start is None and (self._fingerprint or self._has_two_steps()):
                self._ticks += 1
                self._advance(ended=False)
        elif not event.rank and event.step == self._origin and event.lr is not None and self._fingerprint is None:
            self._fingerprint, self._found = event, self._checkpoints.find(event)

    def finish(self, ending: Ending) -> None:
        if not ending.complete:
            if self._start is None and self._found:
                # Another check stopped the stage first, and what was not restored may be the reason.
                self._align()
            return
        self._advance(ended=True)
        if ending.how == "finished":
            self._judge_update_count()
        if self.stream.clock.step is None:
            self.fail("the resumed run made no step; expected it to go on from its checkpoint", code="no-steps")
        elif self.context.original is not None and not self.judged:
            message = f"the stage never gave {self.looks_for}; if its lines have no steps, set `from_step`"
            self.fail(message, code="nothing-judged")

    def remember(self) -> dict[str, Any]:
        return {"exact": self._exact}

    def _script_series(self, kind: Kind) -> tuple[Series, Curve] | None:
        """The series that the original took for this kind, or its replacement, with the original's curve."""
        name, lead = self._original.leads.get(kind.value, PROBE_PREFIX), self.stream.lead(kind)
        if name.startswith(PROBE_PREFIX) or name not in self._original.curves:
            return None
        series = self.stream.series.get(name) or (lead if lead and lead.name not in self._original.curves else None)
        if series is None or series.probe or not series.curve.steps:
            return None
        return series, self._original.curves[name]

    def _numbered_series(self) -> tuple[Series, Curve] | None:
        """The series whose steps show where the run starts. An evaluation may be printed at any time."""
        # An RL trainer may log each loss one rollout later than its reward.
        kinds = (Kind.REWARD, Kind.LOSS, Kind.LR) if self.stream.family.rl else (Kind.LOSS, Kind.REWARD, Kind.LR)
        if self.context.original is None:
            leads = (self.stream.lead(kind) for kind in kinds)
            choices = [(lead, Curve()) for lead in leads if lead and lead.curve.steps and not lead.probe]
        else:
            choices = [each for kind in kinds if (each := self._script_series(kind))]
        return next((each for each in choices if not each[0].counted), None)

    def _has_two_steps(self) -> bool:
        choices = [self._numbered_series() or self._script_series(Kind.LOSS) or self._script_series(Kind.EVAL_LOSS)]
        return any(len(each[0].curve.steps) > 1 for each in choices if each)

    def _is_ready(self) -> bool:
        """A run's first line may be an evaluation or a progress bar's, so the runs are aligned after two steps."""
        updates = self.stream.series.get("probe/lr")
        if self._fingerprints and (updates is None or updates.count < 2):
            return self._ticks >= _PATIENCE and self._has_two_steps()
        names = [self._original.leads.get(kind.value, PROBE_PREFIX) for kind in (Kind.LOSS, Kind.REWARD, Kind.LR)]
        prints_nothing = self.context.original is not None and all(name.startswith(PROBE_PREFIX) for name in names)
        return self._has_two_steps() or (prints_nothing and updates is not None)

    def _advance(self, ended: bool) -> None:
        if self._start is None:
            if not (ended or self._is_ready()):
                return
            self._align()
        for comparison in self._current_comparisons():
            for pair in comparison.new_pairs(ended):
                self.judged += 1
                self._judge_pair(comparison, pair)
            if ended or len(comparison.series.curve.steps) >= SMOOTHING:
                self._judge_without_overlap(comparison)
        if ended:
            self._drop_unmatched_loss()
            for comparison in self._losses():
                self._judge_loss(comparison)
                self._judge_by_noise(comparison)
        self._judge_evaluation(ended)

    def _drop_unmatched_loss(self) -> None:
        """If the two runs never printed the same step, the probe's loss decides alone."""
        printed = self._comparisons.get((Kind.LOSS, False))
        if printed and not printed.compared:
            del self._comparisons[Kind.LOSS, False]

    def _align(self) -> None:
        numbered, updates = self._numbered_series(), self._original.curves.get("probe/lr")
        if numbered and updates:
            self._printed = Numbering.of(numbered[1], updates)
        found, now, from_step = self._found, self._fingerprint, self.stage.from_step
        if found and now:
            # An agent may save between collecting a rollout and learning from it, so its schedule follows other steps.
            in_step = self._compares_losses or abs(found.step - self._origin) <= 1
            self._state = self._checkpoints.compare(found, now, self.settings.tolerance if in_step else None)
            self._state.is_broken |= not self._compares_losses and are_other_weights(found, now)
            self.judged += self._state.weights_equal
        self._start = self._judge_start(*numbered) if numbered else Start()
        if not (state := self._state) or not found:
            return
        step = self._origin + 1
        if state.starts_over:
            message = (
                f"the resumed run starts over: at step {step} it has the original's initial weights{self._cause()}"
            )
            self.fail(message, code="wrong-start", step=step, observed=1, expected=step)
        elif not self._checkpoints.is_named_rightly(found, self._printed, bool(self.stream.family.rl)):
            first = numbered[0].curve.steps[0] if numbered else found.step + 1
            said = f"the resumed run starts at step {first}, from the original's state after update {found.step}"
            message = f"{said}; expected the checkpoint of step {from_step}"
            self.fail(message, code="wrong-start", step=first, observed=first, expected=step)
        elif state.is_broken:
            message = f"at step {step} the state differs from the original's{self._cause()}"
            self.fail(message, code="state-not-restored", step=step)
        elif from_step is not None and found.step != from_step:
            self.note = f"it continues the original after update {found.step}"

    def _judge_start(self, series: Series, original: Curve) -> Start:
        from_step, state, first = self.stage.from_step, self._state, series.curve.steps[0]
        loss, epoch = Comparison(series, original, self.settings.tolerance), self._original.leads.get("epoch", "")
        self.judged += from_step is not None
        if not original.steps:
            start = Start() if from_step is None else start_without_original(series.curve, from_step)
        elif state and self._found and self._printed and state.is_placed:
            if not self._checkpoints.is_named_rightly(self._found, self._printed, bool(self.stream.family.rl)):
                return Start(shift=None)
            measured = self.stream.series.get("probe/loss")
            first_loss = measured.curve.values[0] if measured and measured.curve.values else float("nan")
            start = start_after_update(loss, state.update, self._printed, bool(epoch), first_loss)
        else:
            by_noise = self.settings.exact is False or not self._compares_losses
            start = start_by_curve(loss, from_step, self._original.curves.get(epoch), by_noise)
            if start.shift is None and not state:
                message = (
                    f"the steps begin again at {first}, so the run cannot be compared with the original step by step"
                )
                self.warn(message, code="steps-restarted", step=first)
        if start.expected is not None:
            self._fail_start(series, first, start.expected)
        elif start.shift is not None and original.steps:
            loss.shift = start.shift
            self._keep(loss)
        return start

    def _fail_start(self, series: Series, first: int, expected: int) -> None:
        if self.stage.from_step is None and not (self._state and self._state.weights_equal):
            message = f"the resumed run starts over, at step {first}; expected it to go on from a checkpoint"
            self.fail(message, code="wrong-start", step=first, series=series.name, observed=first)
            return
        why = ", so it found no checkpoint or lost its step" if first <= 1 < expected - 1 else ""
        if self._state and self._state.weights_equal:
            why = f", so it {'skips' if first > expected else 'repeats'} steps"
        message = f"the resumed run starts at step {first}{why}; expected step {expected}"
        self.fail(message, code="wrong-start", step=first, series=series.name, observed=first, expected=expected)

    def _keep(self, comparison: Comparison) -> None:
        series, original, first = comparison.series, comparison.original, comparison.series.curve.steps[0]
        resumed_at = self._origin if self._state is None else self._state.update
        is_sparse = original.at(first + comparison.shift - 1) is None and original.steps[0] < resumed_at
        if series.kind is Kind.LOSS and not series.probe and is_sparse and original.at(resumed_at) is None:
            # A sparse log may print the mean since its last line, which covers fewer steps just after a resume.
            comparison.skip_to = max(comparison.skip_to, first)
        self._comparisons[series.kind, series.probe] = comparison

    def _current_comparisons(self) -> Iterator[Comparison]:
        for kind in (Kind.LR, Kind.LOSS, Kind.EVAL_LOSS) if self._compares_losses else (Kind.LR,):
            for probe in (True, False):
                known = self._comparisons.get((kind, probe))
                if known is None or self.stream.series[known.series.name] is not known.series:
                    self._open_comparison(kind, probe)
                if comparison := self._comparisons.get((kind, probe)):
                    yield comparison

    def _open_comparison(self, kind: Kind, probe: bool) -> None:
        name, state, shift = PROBE_PREFIX + kind.value, self._state, self._start.shift if self._start else None
        if probe:
            series, original = self.stream.series.get(name), self._original.curves.get(name)
            both = (series, original) if series and series.curve.steps and original else None
            if state:
                in_step = self._compares_losses or abs(state.update - self._origin) <= 1
                shift = state.update - self._origin if in_step else None
            else:
                # `from_step` is taken for a count of updates only where there is nothing else to go by.
                alone = self._original.leads.get(kind.value) == name and self.stage.from_step is not None
                shift = 0 if alone and self._numbered_series() is None else None
        elif (both := self._script_series(kind)) and both[0].counted:
            # Lines without steps are numbered from `from_step`, which is right only if each update prints one.
            updates = self._original.curves.get("probe/lr")
            if state and updates:
                shift = state.update - self._origin if both[1].steps[-1] == updates.steps[-1] else None
            elif self.stage.from_step is None:
                shift = None
        if both and shift is not None:
            self._keep(Comparison(*both, self.settings.tolerance, shift))

    def _judge_pair(self, comparison: Comparison, pair: Pair) -> None:
        kind, state = comparison.series.kind, self._state
        if kind is Kind.LOSS:
            self._judge_loss(comparison)
        elif comparison.agree(pair.value, pair.expected):
            return
        elif kind is Kind.LR:
            if not (state and state.adaptive_lr and (state.random or not self._compares_losses)):
                self._fail_value(comparison, pair, "the scheduler was not restored")
        elif self._exact is False:
            self._judge_evaluation_by_noise(comparison, pair)
        else:
            self._eval_mismatch = self._eval_mismatch or (comparison, pair)

    def _losses(self) -> list[Comparison]:
        """The comparisons of the training loss that have any pairs to show, the script's first."""
        both = (self._comparisons.get((Kind.LOSS, probe)) for probe in (False, True))
        return [each for each in both if each and each.series.curve.steps[0] + each.shift <= each.original.steps[-1]]

    def _judge_loss(self, comparison: Comparison) -> None:
        if self._exact is not False:
            # The printed loss may be a running mean, and the probe's may show noise that printing averages away.
            losses = self._losses()
            if not (losses and all(each.mismatch for each in losses)):
                self._exact = any(each.compared and not each.mismatch for each in losses) or None
                return
            self._on_other_losses(losses[0], losses[-1].matched)
        if comparison.compared % SMOOTHING == 0:
            self._judge_by_noise(comparison)

    def _on_other_losses(self, comparison: Comparison, matched: int) -> None:
        pair, state = comparison.mismatch, self._state
        assert pair is not None
        self._exact = False
        restored = state is not None and not state.lost
        # A difference that only the probe can see, after steps that matched, is how unrepeatable kernels look.
        drifts = comparison.series.probe and comparison.series.shadowed and matched >= _STEPS_THAT_SHOW_A_MATCH
        is_explained = restored and state is not None and (bool(state.random) or drifts)
        if self.settings.exact is False and (state is None or restored):
            self.note = "it is not exact, so its loss was judged by its noise"
        elif not is_explained:
            self._fail_value(comparison, pair, self._likely_cause(comparison, pair))
        else:
            said = f"the resume is not exact: {_describe(comparison, pair)}{self._cause()}"
            name, (step, value, expected) = comparison.series.name, pair
            if self.settings.exact or self._was_exact():
                message = (
                    f"{said}; {'`exact` is set' if self.settings.exact else 'the last trusted run resumed exactly'}"
                )
                self.fail(message, code="not-exact", step=step, series=name, observed=value, expected=expected)
            else:
                message = f"{said}; its loss is judged by its noise"
                self.warn(message, code="not-exact", step=step, series=name, observed=value, expected=expected)

    def _was_exact(self) -> bool:
        baseline = self.context.baseline
        for past in reversed(baseline.recent):
            if self.name in past.facts:
                if (exact := past.facts[self.name]["exact"]) is not None:
                    return bool(exact)
            elif any("labels" in each for each in past.facts.get("fingerprints", [])):
                continue  # This check was turned off.
            elif baseline.accepted is None or past.run != baseline.accepted.run:
                # An older version kept no such fact. It passed a resume only if the losses that both runs had matched.
                then, original = past.curves.get(past.leads.get("loss", "")), self._original.loss
                if then and original and len(set(then.steps) & set(original.steps)) > 1:
                    return True
        return False

    def _judge_by_noise(self, comparison: Comparison) -> None:
        if self._exact is False and comparison.compared and (rise := comparison.rise()):
            name, limit = comparison.series.name, rise.expected + rise.allowed
            said = f"{name} is {show_number(rise.level)} (the median of steps {rise.first} to {rise.last})"
            allowed = f"was {show_number(rise.expected)} in the original, whose noise allows up to {show_number(limit)}"
            message = f"{said}, and {allowed}{self._cause()}"
            self.fail(
                message,
                code="worse-than-original",
                step=rise.last,
                series=name,
                observed=rise.level,
                expected=[None, limit],
            )

    def _judge_evaluation(self, ended: bool) -> None:
        """An evaluation that differs waits until the training loss has shown whether the resume is exact."""
        if self._eval_mismatch is None:
            return
        comparison, pair = self._eval_mismatch
        losses = self._losses()
        reach = max((each.matched for each in losses), default=0)
        may_differ = self.settings.exact is False or bool(self._state and self._state.random)
        if self._exact is False or (not losses and self.settings.exact is False):
            self._judge_evaluation_by_noise(comparison, pair)
        elif not ended and losses and (may_differ or reach < _STEPS_THAT_SHOW_A_MATCH):
            return
        elif self._exact:
            said = "the training loss matches, so by inference state that only evaluation uses was not restored"
            self._fail_value(comparison, pair, f"; {said}, such as a moving average of the weights (EMA)", whole=True)
        else:
            self._fail_value(comparison, pair, self._likely_cause(comparison, pair))
        self._eval_mismatch = None

    def _judge_evaluation_by_noise(self, comparison: Comparison, pair: Pair) -> None:
        loss = self._comparisons.get((Kind.LOSS, False)) or self._comparisons.get((Kind.LOSS, True))
        step, name = pair.step + comparison.shift, comparison.series.name
        limit = pair.expected + allowed_eval_rise(
            comparison.original, step, noise_between(loss.original, step, step) if loss else 0
        )
        if pair.value > limit:
            message = f"{_describe(comparison, pair)}, whose noise allows up to {show_number(limit)}{self._cause()}"
            self.fail(
                message,
                code="worse-than-original",
                step=pair.step,
                series=name,
                observed=pair.value,
                expected=[None, limit],
            )

    def _fail_value(self, comparison: Comparison, pair: Pair, inferred: str, whole: bool = False) -> None:
        step, value, expected = pair
        off = f"{abs(value - expected) / abs(expected):.2%} off" if expected else "another value"
        cause = inferred if whole else self._cause(inferred, comparison.series.kind)
        message = f"{_describe(comparison, pair)}: {off}, where {self.settings.tolerance:.2%} is allowed{cause}"
        name = comparison.series.name
        self.fail(message, code="differs-from-original", step=step, series=name, observed=value, expected=expected)

    def _cause(self, inferred: str = "", kind: Kind = Kind.LOSS) -> str:
        state = self._state
        if state and state.lost:
            return f"; not restored: {' and '.join(state.lost)}"
        if state and kind is Kind.LOSS and state.random:
            return f"; not restored: {' and '.join(state.random)}"
        if state and kind is Kind.LOSS and state.lr_compared:
            return "; weights, optimizer and learning rate began equal, so by inference the data or RNG diverged later"
        return f"; by inference from the curve alone, {inferred}" if inferred else ""

    def _likely_cause(self, comparison: Comparison, pair: Pair) -> str:
        if comparison.matched:
            return "the first step matched, so the optimizer or the scheduler was not restored, or runs do not repeat"
        if abs(pair.value - comparison.original.values[0]) < abs(pair.value - pair.expected):
            return "the weights were not restored"
        advice = "if other batches are expected, set `resume: {exact: false}`"
        return f"the data order, the RNG or some weights were not restored; {advice}"

    def _judge_without_overlap(self, comparison: Comparison) -> None:
        series, original = comparison.series, comparison.original
        step, first = series.curve.steps[0], series.curve.values[0]
        if series.kind in self._landed or series.shadowed or len(original.values) < 2:
            return
        if step + comparison.shift <= original.steps[-1]:
            return
        self._landed.add(series.kind)
        self.judged += 1
        if series.kind is Kind.LR:
            start, end = original.values[0], original.values[-1]
            if isclose(first, start, rel_tol=0.01) and not isclose(first, end, rel_tol=0.1):
                said = f"{series.name} is back at its first value, {first:.6g}, at step {step}"
                cause = self._cause("the scheduler was not restored", Kind.LR)
                message = f"{said}; expected it to go on from {end:.6g}{cause}"
                self.fail(
                    message, code="schedule-restarted", step=step, series=series.name, observed=first, expected=end
                )
        elif (landing := Landing.of(series.curve, original)).restarted:
            level, start, end, _ = landing
            said = f"{series.name} resumes at {level:.6g} (smoothed) at step {step}"
            cause = self._cause("the weights were not restored")
            message = f"{said}, nearer the start of training, {start:.6g}, than its end, {end:.6g}{cause}"
            self.fail(message, code="loss-restarted", step=step, series=series.name, observed=level, expected=end)

    def _judge_update_count(self) -> None:
        state, printed, numbered = self._state, self._printed, self._numbered_series()
        updates = self.stream.series.get("probe/lr")
        if not (state and state.weights_equal and printed and numbered and updates and self._start):
            return
        if self.stream.family.rl or state.update >= printed.last_update:
            return
        made, last = updates.last_step - self._origin, numbered[0].curve.steps[-1]
        if extra := extra_updates(printed, last, state.update + made, renumbered=self._start.shift is None):
            what = f"{'repeats' if extra > 0 else 'skips'} {plural(abs(extra), 'step')}"
            took = f"it took {plural(made, 'update')} to reach step {last}"
            message = f"the resumed run {what}: {took}; expected {made - extra}"
            self.fail(message, code="wrong-update-count", step=last, observed=made, expected=made - extra)


def _describe(comparison: Comparison, pair: Pair) -> str:
    said = f"{comparison.series.name} is {show_number(pair.value)} at step {pair.step}"
    return f"{said}, and was {show_number(pair.expected)} in the original"
