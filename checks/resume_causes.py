"""Says what a failed resume did not restore: from the probe's fingerprints, or else by inference from the curves."""

from farm.checks.resume_curves import Comparison, Pair
from farm.checks.resume_state import Restored
from farm.model.causes import Cause
from farm.series.names import Kind

_BY_CODE = {
    "wrong-start": "the checkpoint, or its step",
    "wrong-update-count": "the count of steps or epochs",
    "no-steps": "the count of steps or epochs",
    "steps-restarted": "the count of steps",
    "nothing-judged": "the count of steps",
}
_BY_KIND = {Kind.LR: "the scheduler", Kind.EVAL_LOSS: "state that only evaluation uses"}


def cause_of(code: str, kind: Kind, state: Restored | None) -> Cause:
    """`kind` is that of the series in which the finding shows."""
    if code not in _BY_CODE and state and (lost := state.not_restored(kind)):
        return lost[0][1]
    by_curve = "the weights" if code == "loss-restarted" else _BY_KIND.get(kind, "the training state")
    return Cause(part="state", where=_BY_CODE.get(code, by_curve))


def explain(state: Restored | None, inferred: str = "", kind: Kind = Kind.LOSS) -> str:
    """The end of a message. `inferred` is what the curve suggests, for when the probe saw no difference."""
    if state and (lost := state.not_restored(kind)):
        return f"; not restored: {' and '.join(said for said, _ in lost)}"
    if state and kind is Kind.LOSS and state.lr_compared:
        return "; weights, optimizer and learning rate began equal, so by inference the data or RNG diverged later"
    return f"; by inference from the curve alone, {inferred}" if inferred else ""


def infer_from_curve(comparison: Comparison, pair: Pair) -> str:
    if comparison.matched:
        return "the first step matched, so the optimizer or the scheduler was not restored, or runs do not repeat"
    if abs(pair.value - comparison.original.values[0]) < abs(pair.value - pair.expected):
        return "the weights were not restored"
    advice = "if other batches are expected, set `resume: {exact: false}`"
    # The optimizer shows from the second step on, which a sparse log may be the first to print.
    optimizer = "the optimizer, " if comparison.original.at(pair.step + comparison.shift - 1) is None else ""
    return f"{optimizer}the data order, the RNG or some weights were not restored; {advice}"
