"""Compares a run's record with those of trusted runs."""

from collections.abc import Mapping
from typing import Any

from farm.judging.causes.assembly import FORMAT
from farm.judging.causes.change_words import describe
from farm.judging.causes.first_updates import ENVIRONMENT, FirstUpdates
from farm.judging.causes.later import curves_are_identical, later_causes
from farm.judging.causes.listing import differences, module_rows
from farm.judging.causes.renames import names_as_in
from farm.judging.causes.run import Run
from farm.model.causes import Cause, Comparison
from farm.util.text import plural

Record = dict[str, Any]
_TRUSTED_RUNS, _MAX_CAUSES, _MAX_DIFFERENCES = 3, 10, 200
_LIMITS = {
    "compiled": "torch.compile is in use, so a compiled model is recorded at its boundary, and not inside",
    "stepless": "no optimizer stepped, so only the first forward and backward pass is recorded",
    "cut": "the model is so large that only its first modules are recorded",
}
_NOT_SEEDED = "the runs draw other random numbers, so only settings and sizes are compared; `seed: N` would show more"
_PLACES = {"gradients": "the backward pass", "step": "the optimizer's step", "batch": "the data"}


def compare(record: Record, others: Mapping[str, Record]) -> Comparison:
    """`others` has the trusted records by their runs' ids, oldest first."""
    notes = [words for flag, words in _LIMITS.items() if any(each.get(flag) for each in record.get("updates", ()))]
    against = [name for name, each in others.items() if each.get("format") == record.get("format") == FORMAT]
    if not (against := against[-_TRUSTED_RUNS:]):
        return Comparison(summary="no trusted run has a record to compare with", notes=notes)
    trusted = [Run(others[name], names_as_in(record["modules"], others[name]["modules"])) for name in against[::-1]]
    first = FirstUpdates(run := Run(record), trusted)
    causes = first.causes()
    causes += later_causes(run, trusted, causes, first.is_exact)
    outcome, summary = _outcome(first, causes)
    # The environment changes often and seldom matters, so it is blamed only when nothing else is.
    causes += [describe(each, run) for each in first.changes if each.kind in ENVIRONMENT]
    unique: dict[tuple[str, str], Cause] = {}
    for cause in sorted(causes, key=lambda each: each.part == "unknown"):
        unique.setdefault((cause.part, cause.where), cause)
    kept = dict(list(unique.items())[:_MAX_CAUSES])
    rest = [each for each in differences(first) if (each.part, each.where) not in kept]
    notes += [] if first.is_exact else [_NOT_SEEDED]
    if len(rest) > _MAX_DIFFERENCES:
        notes.append(f"{len(rest) - _MAX_DIFFERENCES} more differences are left out")
    return Comparison(
        outcome=outcome,
        summary=summary,
        against=against,
        updates=len(first.updates),
        causes=list(kept.values()),
        differences=rest[:_MAX_DIFFERENCES],
        modules=module_rows(first),
        notes=notes,
    )


def _outcome(first: FirstUpdates, causes: list[Cause]) -> tuple[Any, str]:
    run, then = first.run, first.trusted[0]
    span = f"the first {plural(len(first.updates), 'update')}" if first.updates[1:] else "the first update"
    if causes:
        place = f"`{causes[0].where}`" if causes[0].where else f"update {causes[0].step}"
        part = "" if causes[0].part == "unknown" else f" ({causes[0].part})"
        return "different", f"first differs at {place}{part}: {causes[0].message}"
    if not first.is_exact or not first.states:
        return "unknown", "no setting differs, but the values cannot be compared: the runs do not repeat each other"
    if first.states != {"identical"}:
        items = (item for update in first.updates for item in update.items.values())
        item = next(each for each in items if first.values.overall(each).state != "identical")
        while item.parent and any(each.state != "identical" for each in first.values.inputs(item).values()):
            item = item.parent
        place = f"`{run.modules[item.name].label}`" if item.kind == "call" else _PLACES.get(item.kind, "the loss")
        return "noise", f"within float noise in {span}, from {place} on"
    if not curves_are_identical(run, then):
        return "noise", f"bit-identical in {span}, and within float noise after that"
    losses = len(run.curve("loss").keys() & then.curve("loss").keys())
    beyond = f", and in the loss of all {losses} that were compared" if losses > len(first.updates) else ""
    return "identical", f"bit-identical in {span}{beyond}"
