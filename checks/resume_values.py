"""Judges a resumed run's losses, evaluations and learning rates, once it is aligned with the original."""

from typing import TYPE_CHECKING

from farm.checks.resume_causes import explain, infer_from_curve
from farm.checks.resume_curves import SMOOTHING, Comparison, Pair
from farm.checks.resume_pairing import Pairing
from farm.checks.resume_restarts import fail_if_restarted
from farm.checks.resume_state import was_exact
from farm.model.context import Trace
from farm.series.names import Kind
from farm.series.noise import allowed_eval_rise, noise_between
from farm.util.text import show_number

if TYPE_CHECKING:
    from farm.checks.resume import Resume

_STEPS_THAT_SHOW_A_MATCH = 3


class ValueJudge:
    def __init__(self, check: "Resume", pairs: Pairing, original: Trace) -> None:
        self.exact: bool | None = None
        """Whether the losses match the original's. None until some have been compared."""
        self._check, self._settings, self._pairs, self._original = check, check.settings, pairs, original
        self._landed: set[Kind] = set()
        self._eval_mismatch: tuple[Comparison, Pair] | None = None

    def advance(self, compares_losses: bool, ended: bool) -> None:
        """Judges the values that have arrived since the last call."""
        for comparison in self._pairs.comparisons(compares_losses):
            for pair in comparison.new_pairs(ended):
                self._check.judged += 1
                self._judge_pair(comparison, pair, compares_losses)
            if ended or len(comparison.series.curve.steps) >= SMOOTHING:
                self._judge_without_overlap(comparison)
        if ended:
            self._pairs.drop_unmatched_loss()
            for comparison in self._pairs.losses():
                self._judge_loss(comparison)
                self._judge_by_noise(comparison)
        self._judge_evaluation(ended)

    def _judge_pair(self, comparison: Comparison, pair: Pair, compares_losses: bool) -> None:
        kind, state = comparison.series.kind, self._pairs.state
        if kind is Kind.LOSS:
            self._judge_loss(comparison)
        elif comparison.agree(pair.value, pair.expected):
            return
        elif kind is Kind.LR:
            if not (state and state.adaptive_lr and (state.random or not compares_losses)):
                self._fail_value(comparison, pair, "the scheduler was not restored")
        elif self.exact is False:
            self._judge_evaluation_by_noise(comparison, pair)
        else:
            self._eval_mismatch = self._eval_mismatch or (comparison, pair)

    def _judge_loss(self, comparison: Comparison) -> None:
        if self.exact is not False:
            # The printed loss may be a running mean, and the probe's may show noise that printing averages away.
            losses = self._pairs.losses()
            if not (losses and all(each.mismatch for each in losses)):
                self.exact = any(each.compared and not each.mismatch for each in losses) or None
                if self.exact and losses[0].mismatch:
                    self._check.note = (
                        f"{losses[0].series.name} differs, but the loss of each update matches the original's"
                    )
                return
            self._on_other_losses(losses[0], losses[-1].matched)
        if comparison.compared % SMOOTHING == 0:
            self._judge_by_noise(comparison)

    def _on_other_losses(self, comparison: Comparison, matched: int) -> None:
        pair, state = comparison.mismatch, self._pairs.state
        assert pair is not None
        self.exact, self._check.note = False, ""
        restored = state is not None and not state.lost
        # A difference that only the probe can see, after steps that matched, is how unrepeatable kernels look.
        drifts = comparison.series.probe and comparison.series.shadowed and matched >= _STEPS_THAT_SHOW_A_MATCH
        is_explained = restored and state is not None and (bool(state.random) or drifts)
        if self._settings.exact is False and (state is None or restored):
            self._check.note = "it is not exact, so its loss was judged by its noise"
        elif not is_explained:
            self._fail_value(comparison, pair, infer_from_curve(comparison, pair))
        else:
            said = f"the resume is not exact: {_describe(comparison, pair)}{explain(self._pairs.state)}"
            name, (step, value, expected) = comparison.series.name, pair
            if self._settings.exact or was_exact(self._check.context.baseline, self._original):
                message = (
                    f"{said}; {'`exact` is set' if self._settings.exact else 'the last trusted run resumed exactly'}"
                )
                self._check.fail(message, code="not-exact", step=step, series=name, observed=value, expected=expected)
            else:
                message = f"{said}; its loss is judged by its noise"
                self._check.warn(message, code="not-exact", step=step, series=name, observed=value, expected=expected)

    def _judge_by_noise(self, comparison: Comparison) -> None:
        if self.exact is False and comparison.compared and (rise := comparison.rise()):
            name, limit = comparison.series.name, rise.expected + rise.allowed
            said = f"{name} is {show_number(rise.level)} (the median of steps {rise.first} to {rise.last})"
            allowed = f"was {show_number(rise.expected)} in the original, whose noise allows up to {show_number(limit)}"
            message = f"{said}, and {allowed}{explain(self._pairs.state)}"
            self._check.fail(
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
        losses = self._pairs.losses()
        reach = max((each.matched for each in losses), default=0)
        may_differ = self._settings.exact is False or bool(self._pairs.state and self._pairs.state.random)
        if self.exact is False or (not losses and self._settings.exact is False):
            self._judge_evaluation_by_noise(comparison, pair)
        elif not ended and losses and (may_differ or reach < _STEPS_THAT_SHOW_A_MATCH):
            return
        elif self.exact and not (self._pairs.state and self._pairs.state.not_restored(Kind.EVAL_LOSS)):
            said = "the training loss matches, so by inference state that only evaluation uses was not restored"
            self._fail_value(comparison, pair, f"; {said}, such as a moving average of the weights (EMA)", whole=True)
        else:
            self._fail_value(comparison, pair, infer_from_curve(comparison, pair))
        self._eval_mismatch = None

    def _judge_evaluation_by_noise(self, comparison: Comparison, pair: Pair) -> None:
        loss = self._pairs.original_loss()
        step, name = pair.step + comparison.shift, comparison.series.name
        limit = pair.expected + allowed_eval_rise(
            comparison.original, step, noise_between(loss, step, step) if loss else 0
        )
        if pair.value > limit:
            message = f"{_describe(comparison, pair)}, whose noise allows up to {show_number(limit)}"
            self._check.fail(
                message + explain(self._pairs.state),
                code="worse-than-original",
                step=pair.step,
                series=name,
                observed=pair.value,
                expected=[None, limit],
            )

    def _fail_value(self, comparison: Comparison, pair: Pair, inferred: str, whole: bool = False) -> None:
        step, value, expected = pair
        off = f"{abs(value - expected) / abs(expected):.2%} off" if expected else "another value"
        cause = inferred if whole else explain(self._pairs.state, inferred, comparison.series.kind)
        message = f"{_describe(comparison, pair)}: {off}, where {self._settings.tolerance:.2%} is allowed{cause}"
        name = comparison.series.name
        self._check.fail(
            message, code="differs-from-original", step=step, series=name, observed=value, expected=expected
        )

    def _judge_without_overlap(self, comparison: Comparison) -> None:
        series, original = comparison.series, comparison.original
        if series.kind in self._landed or series.shadowed or len(original.values) < 2:
            return
        if series.curve.steps[0] + comparison.shift <= original.steps[-1]:
            return
        self._landed.add(series.kind)
        self._check.judged += 1
        fail_if_restarted(self._check, series, original, self._pairs.state)


def _describe(comparison: Comparison, pair: Pair) -> str:
    said = f"{comparison.series.name} is {show_number(pair.value)} at step {pair.step}"
    return f"{said}, and was {show_number(pair.expected)} in the original"
