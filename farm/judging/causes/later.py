"""Finds the causes of faults that begin after the recorded updates."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from farm.judging.causes.change_words import LAST_GOOD, show
from farm.judging.causes.drift import own_drift
from farm.judging.causes.partings.search import find_input_shift
from farm.judging.causes.run import Run
from farm.judging.causes.values import Values, noise_of
from farm.model.causes import Cause
from farm.util.text import plural, show_names

# Noise grows little by little, so a step counts as the parting only if the gap jumps there by this factor.
_JUMP = 30


def later_causes(run: Run, trusted: Sequence[Run], early: list[Cause], is_exact: bool) -> list[Cause]:
    """`early` are the causes that show in the recorded updates."""
    found = list(_state_causes(run, trusted))
    if not any(each.part in ("optimizer", "schedule") for each in early):
        found += filter(None, [_schedule_cause(run, trusted)])
    found.sort(key=lambda each: each.step or 0)
    if early:
        return found
    unexplained = _unexplained_parting(run, trusted) if is_exact else None
    parts_at = unexplained.step if unexplained else None
    before = [each for each in found if (each.step or 0) <= (parts_at or math.inf)]
    data = _data_cause(run, trusted)
    # Another batch may follow from any earlier change, through the random generator.
    if data and (data.step or 0) > min([parts_at or math.inf, *((each.step or 0) - 1 for each in before)]):
        data = None
    drift = own_drift(run, trusted, parts_at) if (unexplained or not is_exact) and not before else []
    if data and (shift := next((each for each in drift if each.part == "data"), None)):
        data.message += f"; {shift.message}"
        drift.remove(shift)
    explaining = [*filter(None, [data]), *before, *drift]
    return [*(explaining or filter(None, [unexplained])), *found[len(before) :]]


def _gap(one: float, other: float) -> float:
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


def _parting_update(run: Run, trusted: Sequence[Run], name: str) -> int | None:
    """The first update at which a series leaves the trusted runs', for as long as those repeat each other."""
    first, second = trusted[0].curve(name), trusted[:2][-1].curve(name)
    widest = 1e-9 if name == "lr" else noise_of(trusted[0]) / _JUMP
    for update, value in run.curve(name).items():
        if update in first and update in second:
            widest = max(widest, _gap(first[update], second[update]))
            if (gap := _gap(value, first[update])) > _JUMP * widest:
                return update
            widest = max(widest, gap)
    return None


def curves_are_identical(run: Run, then: Run) -> bool:
    earlier = then.curve("loss")
    return all(earlier.get(update, value) == value for update, value in run.curve("loss").items())


def _schedule_cause(run: Run, trusted: Sequence[Run]) -> Cause | None:
    if (update := _parting_update(run, trusted, "lr")) is None:
        return None
    now, then = run.curve("lr")[update], trusted[0].curve("lr")[update]
    said = f"the learning rate leaves its schedule at update {update}: it is {now:.6g}, and was {then:.6g} {LAST_GOOD}"
    built = (each.fields["options"].get("built") for one in run.updates for each in one.of_kind("loop"))
    return Cause(part="schedule", where="lr", step=update, message=said, source=next(filter(None, built), ""))


def _data_cause(run: Run, trusted: Sequence[Run]) -> Cause | None:
    hashes = [each.record["hashes"] for each in (run, trusted[0], trusted[:2][-1])]
    for update, (now, first, second) in enumerate(zip(*hashes, strict=False), 1):
        if first != second:
            return None
        if now != first and None not in (now, first):
            # A norm layer can hide a change of the data from the first losses, but the record has the batch itself.
            if update == 1 and (recorded := find_input_shift(Values(run, trusted))):
                return recorded
            earlier = hashes[0][: update - 1]
            repeats = f": it repeats update {earlier.index(now) + 1}'s" if now in earlier else ""
            said = f"the batch differs from update {update} on{repeats}, and until then every batch was the same"
            return Cause(part="data", where="batch", step=update, message=said)
    return None


def _state_causes(run: Run, trusted: Sequence[Run]) -> Iterator[Cause]:
    """Changes of mode, trainability or hyperparameters that the trusted runs did not make, or that only they made."""

    def changes(of: Run) -> dict[tuple[Any, ...], dict[str, Any]]:
        listed = [each | {"names": [of.name_of(key) for key in each.get("keys", ())]} for each in of.record["changes"]]
        return {(each["what"], each["after"], str(each.get("new")), *each["names"]): each for each in listed}

    now, earlier = changes(run), [changes(each) for each in trusted]
    reached = [max(each.curve("lr"), default=0) for each in (run, trusted[0])]
    seen = {"not finite"}
    for key, change in now.items():
        # Where the trusted runs make such changes at different updates, as with dropped layers, one more says nothing.
        usual = [{each for each in one if each[0] == key[0]} for one in earlier]
        is_new = not any(key in each for each in usual) and usual[0] == usual[:2][-1] and change["update"] <= reached[1]
        if is_new and key[0] not in seen:
            seen.add(key[0])
            yield _state_cause(run, change, f"unlike {LAST_GOOD}")
    for key, change in earlier[0].items():
        is_missed = key not in now and key in earlier[:2][-1] and change["update"] <= reached[0]
        if is_missed and key[0] not in seen:
            seen.add(key[0])
            yield _state_cause(run, change, f"but only {LAST_GOOD}, and not in this one")


def _state_cause(run: Run, change: dict[str, Any], contrast: str) -> Cause:
    what, step, last = change["what"], change["after"] + 1, change["update"]
    when = f"at update {step}, {contrast}" if step == last else f"between updates {step} and {last}, {contrast}"
    if "new" in change:
        said = f"{what} changes from {show(change['old'])} to {show(change['new'])} {when}"
        return Cause(part="optimizer", where=what, step=step, message=said)
    names = [run.modules[name].label if name in run.modules else name for name in change["names"]]
    if what in ("eval", "train"):
        more = f" and {plural(change['count'] - 1, 'more module')}" if names[1:] else ""
        said = f"`{names[0]}`{more} {'go' if more else 'goes'} into {what} mode {when}"
        return Cause(part="forward", where=names[0], step=step, message=said)
    said = f"{plural(change['count'], 'parameter')} ({show_names(names, 4)}) become {what} {when}"
    return Cause(part="model", where=names[0], step=step, message=said)


def _unexplained_parting(run: Run, trusted: Sequence[Run]) -> Cause | None:
    loss, norm = (_parting_update(run, trusted, name) or math.inf for name in ("loss", "grad_norm"))
    if norm < loss:
        said = f"the gradients differ from update {norm} on, although that update's loss is the same"
        return Cause(part="backward", where="gradients", step=int(norm), message=said)
    if math.isinf(loss):
        return None
    said = (
        f"the runs part at update {loss}, after the updates that are recorded in full, and no watched setting changes"
    )
    return Cause(part="unknown", step=int(loss), message=said)
