"""Tells which of the differences in the recorded updates are causes, and which follow or have no effect."""

from collections.abc import Sequence
from dataclasses import replace

from farm.judging.causes.change_words import describe
from farm.judging.causes.changes import OF_MODULES, Change, find_changes
from farm.judging.causes.code_changes import code_change, loader_change, operator_change
from farm.judging.causes.partings.parting import Parting
from farm.judging.causes.partings.search import find_parting
from farm.judging.causes.run import Run
from farm.judging.causes.values import FLOAT32_NOISE, Values
from farm.model.causes import Cause

ENVIRONMENT = ("environment", "variable")
# These may change because something before them did, so each is a cause only at the place where the runs part.
_MAY_FOLLOW = ("argument", "loss scale")
_FOLLOW_VALUES = ("function", "clip")
# These steer a buffer, and so show only when the model is evaluated.
_FOR_EVALUATION = ("momentum", "track_running_stats")
# A class may be renamed, or replaced by one that does the same.
_CLASSES = {("loader", "dataset"), ("loader", "sampler"), ("optimizer", ""), ("scheduler", "class")}
_CLASSES |= {("scheduler", "function")}
_OF_STEPS = ("held", "optimizer", "group", "pace", "scheduler")


class FirstUpdates:
    def __init__(self, run: Run, trusted: Sequence[Run]) -> None:
        self.run, self.trusted, self.values = run, trusted, Values(run, trusted)
        self.updates = run.updates[: len(trusted[0].updates)]
        self.parting = find_parting(self.values)
        self.changes = find_changes(run, trusted)
        results = (item for update in self.updates for item in update.of_kind("backward", "gradients", "step"))
        self.states = {each.state for item in results for each in self.values.of(item).values()}
        """How the losses, gradients and steps compare."""
        self.is_exact = "varies" not in self.states and (self.parting is None or self.parting.is_exact)
        """False if the runs draw other random numbers."""
        self._unmoved = {states: self._with_outputs(states) for states in (("identical",), ("identical", "noise"))}

    def causes(self) -> list[Cause]:
        run, parting = self.run, self.parting
        changes = [each for each in self.changes if each.kind not in ENVIRONMENT and not self._had_no_effect(each)]
        apart = [each for each in changes if each.kind not in _MAY_FOLLOW]
        if parting is None and self.is_exact:
            return [describe(each, run) for each in apart]
        if parting and self.is_exact:
            explaining = self._explaining(parting, changes)
            if explaining or not parting.is_redrawn:
                others = [each for each in apart if each not in explaining and each.kind not in _FOLLOW_VALUES]
                first = _placed(describe(explaining[0], run), parting) if explaining else parting.cause
                return [first, *(describe(each, run) for each in (*explaining[1:], *others))]
        # With other random numbers, what is certain comes first, and then what has only changed in size.
        shifted = find_parting(Values(run, self.trusted, exact=False)) if parting and parting.is_redrawn else parting
        inferred = [*self.edits(), *([parting.cause] if parting and parting is not shifted else [])]
        if shifted:
            # Sizes say little after the first layers, but much of data and of initial weights.
            inferred.insert(0 if shifted.cause.part in ("data", "model") else len(inferred), shifted.cause)
        return [describe(each, run) for each in apart] + inferred

    def _with_outputs(self, states: tuple[str, ...]) -> set[str]:
        """The modules whose outputs in the first update all compare in one of these ways."""
        calls = [item for item in self.updates[0].of_kind("call") if self.values.of(item)]
        other = {item.name for item in calls if self.values.overall(item).state not in states}
        same = {item.name for item in calls} - other
        # A module that only one of the runs has, or that is never called, can act only through its parent.
        unseen = [
            each for one in (self.trusted[0], self.run) for each in one.modules.values() if each.name not in other
        ]
        return same | {each.name for each in unseen if any(up.name in same for up in each.ancestors())}

    def _had_no_effect(self, change: Change) -> bool:
        # In half precision, a real change to a number can hide in the noise.
        is_number = change.kind in ("module", "config", "loss") and type(change.now.value) in (int, float)
        same = ("identical",) if is_number and self.values.noise > FLOAT32_NOISE else ("identical", "noise")
        all_same = bool(self.states) and self.states <= set(same)
        if change.kind in OF_MODULES and change.name not in _FOR_EVALUATION:
            # A parameter that is new or gone may change nothing until it has been trained.
            return all_same or (change.kind != "shape" and set(change.owners) <= self._unmoved[same])
        if change.kind in ("config", "losses", "loss", "autocast") or (change.kind, change.name) in _CLASSES:
            return all_same
        if change.kind == "loop":
            now, then = ([name for name in each.value if name != "zero_grad"] for each in (change.now, change.then))
            return all_same and len(self.updates) > 1 and now == then
        return change.kind in ("precision", "loss scale") and self.states == {"identical"}

    def _explaining(self, parting: Parting, changes: list[Change]) -> list[Change]:
        """The changes that could make the runs part at this very place, likeliest first."""
        kinds = parting.kinds
        if parting.item is None:
            changes = self._of_parameters(changes)
        elif parting.item.update > 1 and parting.item.kind in ("call", "loss", "backward"):
            # An earlier step may have moved the weights otherwise, by too little to show until now.
            kinds = (*_OF_STEPS, *kinds)
        near = [each for each in changes if each.kind not in OF_MODULES or not parting.modules.isdisjoint(each.owners)]
        return sorted((each for each in near if each.kind in kinds), key=lambda each: kinds.index(each.kind))

    def _of_parameters(self, changes: list[Change]) -> list[Change]:
        """Leaves out the changes to modules that leave their parameters as they were."""
        reshaped = {owner for each in changes if each.kind == "shape" for owner in each.owners}
        owners = [each for one in (self.run, self.trusted[0]) for each in one.owners.values()]
        holders = {each.name for owner in owners for each in (owner, *owner.ancestors())}
        affected = {"module": reshaped, "type": holders}
        return [each for each in changes if each.kind not in affected or affected[each.kind] & set(each.owners)]

    def edits(self) -> list[Cause]:
        """One cause for each class whose code has changed, and one for the script's if it runs other operators."""
        run, then, found = self.run, self.trusted[0], {}
        for item in self.updates[0].of_kind("call", "backward"):
            earlier = self.values.earlier(item)
            # What a model runs may depend on its data, which shows among the trusted runs too.
            steady = bool(earlier) and not any(operator_change(each, earlier[0]) for each in earlier[1:])
            ran = operator_change(item, earlier[0]) if steady else ""
            if item.kind == "backward" and ran:
                said = f"the script computes the loss otherwise: {ran}"
                found[""] = Cause(part="loss", where="the loss", step=1, message=said, source=item.line)
            elif item.kind == "call" and (edit := code_change(module := run.modules[item.name], run, then)).is_edited:
                said = f"in `{module.label}`, {edit.words}" + (f": {ran}" if ran else "")
                cause = Cause(part="forward", where=module.label, step=1, message=said, source=edit.source)
                found.setdefault(module.type, replace(cause, last_line=edit.last_line))
        if (edit := loader_change(run, then)).is_edited:
            cause = Cause(part="data", where="loader", step=1, message=edit.words, source=edit.source)
            return [replace(cause, last_line=edit.last_line), *found.values()]
        return list(found.values())


def _placed(cause: Cause, parting: Parting) -> Cause:
    """Adds where the runs part to a change that does not say so itself."""
    place = parting.cause.where
    if parting.item and parting.item.kind == "call" and place not in cause.message:
        cause.message += f"; the runs part at `{place}`"
    if not cause.source:
        cause.source, cause.last_line = parting.cause.source, parting.cause.last_line
    return cause
