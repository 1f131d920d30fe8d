"""Extends the comparison of two runs' first updates to their whole curves, and keeps both in the stage's folder."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from farm.driver import code_state
from farm.model.causes import Comparison
from farm.model.context import MIN_RUNS, Trace
from farm.model.paths import StageFolder
from farm.model.result import ComparisonSummary
from farm.util.text import plural

RECORD = "record"
_KINDS = ("loss", "eval_loss", "reward")
_PROBE_LOSS = "probe/loss"
_ROUNDING = 1e-5
# Training magnifies rounding, but gradually. A gap of this size that opens at once has another cause.
_WIDE_GAP, _JUMP = 1e-2, 100
_KEPT_CAUSES = 3


class _Gap(NamedTuple):
    step: int
    series: str
    share: float
    varies: bool
    """True if the other runs differ among themselves at this step."""
    is_last_digit: bool
    """True if the values may differ only because they were rounded for the log."""


def _compared_series(trace: Trace) -> list[str]:
    names = (*(trace.leads.get(kind) for kind in _KINDS), _PROBE_LOSS)
    return [name for name in dict.fromkeys(names) if name and name in trace.curves]


def _gaps(trace: Trace, others: Sequence[Trace]) -> list[_Gap]:
    """One for each value that the latest of the other runs has too."""
    gaps = []
    for name in _compared_series(trace):
        curves, own = [each.curves[name] for each in others[-MIN_RUNS:] if name in each.curves], trace.curves[name]
        for step, value in zip(own.steps, own.values, strict=True) if name in others[-1].curves else ():
            if (then := curves[-1].at(step)) is not None:
                share = abs(value - then) / (abs(then) or abs(value) or 1)
                varies = any(curve.at(step) not in (then, None) for curve in curves)
                digit = 10.0 ** min(int(Decimal(repr(each)).as_tuple().exponent) for each in (value, then))
                label = "the loss" if name == _PROBE_LOSS else name
                gaps.append(_Gap(step, label, share, varies, abs(value - then) < 1.5 * digit))
    return sorted(gaps, key=lambda gap: gap.step)


def summarise(comparison: Comparison | None, trace: Trace, others: Sequence[Trace]) -> ComparisonSummary | None:
    """A record covers only the first updates, so the curves decide whether the rest of the run agrees as well."""
    if not others:
        return None
    first = comparison or Comparison()
    found = ComparisonSummary(
        outcome=first.outcome,
        summary=first.summary.rstrip("."),
        against=first.against or [each.run for each in others],
        updates=first.updates,
        causes=first.causes[:_KEPT_CAUSES] if first.outcome == "different" else [],
    )
    gaps = _gaps(trace, others)
    if first.outcome == "identical":
        _after_identical_updates(found, gaps)
    elif first.outcome == "noise":
        _after_noise(found, gaps)
    elif not first.updates:
        _with_no_record(found, gaps)
    return found if found.summary else None


def _percent(share: float) -> str:
    return f"{Decimal(f'{100 * share:.2g}'):f}%" if share < 100 else "over 10,000%"


def _first_difference(gap: _Gap) -> str:
    return f"{gap.series} first differs at step {gap.step}, by {_percent(gap.share)}"


def _after_identical_updates(found: ComparisonSummary, gaps: list[_Gap]) -> None:
    start, unequal = f"the first {plural(found.updates, 'update')}", [gap for gap in gaps if gap.share]
    if not unequal:
        rest = f", and every loss is equal up to step {gaps[-1].step}" if gaps else "; no later loss could be compared"
        found.summary = f"bit-identical in {start}{rest}"
    elif max(gap.share for gap in unequal) <= _ROUNDING:
        found.outcome, found.summary = "noise", f"within float noise, from step {unequal[0].step} on; {start} match"
    elif steady := [gap for gap in unequal if not gap.varies]:
        found.outcome, found.summary = "different", f"{_first_difference(steady[0])}, although {start} match"
    else:
        found.outcome = "unknown"
        found.summary = f"{start} match; {_first_difference(unequal[0])}, but from there the other runs vary too"


def _after_noise(found: ComparisonSummary, gaps: list[_Gap]) -> None:
    widest = 0.0
    for gap in gaps:
        if gap.share > max(_WIDE_GAP, _JUMP * widest) and not (gap.varies or gap.is_last_digit):
            start = f"the first {plural(found.updates, 'update')} differ only by rounding"
            found.outcome = "different"
            found.summary = f"{gap.series} differs by {_percent(gap.share)} at step {gap.step}, although {start}"
            return
        widest = max(widest, gap.share)
    if gaps:
        how = f"no loss differs by more than {_percent(widest)}" if widest else "every loss is equal"
        found.summary += f"; {how} up to step {gaps[-1].step}"


def _with_no_record(found: ComparisonSummary, gaps: list[_Gap]) -> None:
    if not gaps:
        return
    why = found.summary or "only the curves could be compared"
    if steady := [gap for gap in gaps if gap.share > _ROUNDING and not gap.varies]:
        # One other run cannot show what varies by itself, and neither can a coincidence of rounded values.
        is_sure = len(found.against) > 1 and not any(gap.varies for gap in gaps if gap.step <= steady[0].step)
        found.outcome = "different" if is_sure else "unknown"
        found.summary = f"{_first_difference(next(gap for gap in gaps if gap.share))}; {why}"
    elif any(gap.share for gap in gaps):
        found.summary = f"no loss differs by more than {_percent(max(gap.share for gap in gaps))}; {why}"
    else:
        found.summary = f"every loss is equal up to step {gaps[-1].step}; {why}"


def keep_comparison(folder: StageFolder, trace: Trace, comparison: Comparison | None) -> None:
    """Writes what `farm explain` and the report need, so that neither depends on a history."""
    facts = {name: trace.facts[name] for name in (RECORD, code_state.FACT) if name in trace.facts}
    curves = {name: trace.curves[name] for name in _compared_series(trace)}
    if curves or RECORD in facts:
        folder.write_record(Trace(run=trace.run, curves=curves, leads=trace.leads, facts=facts))
    if comparison:
        folder.write_comparison(comparison)
