"""Compares a run's record with those of trusted runs, and tells causes from what merely follows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from farm.judging.causes import later
from farm.judging.causes.assembly import FORMAT
from farm.judging.causes.changes import OF_MODULES, Change, find_changes
from farm.judging.causes.code_changes import code_change, operator_change
from farm.judging.causes.parting import Parting, find_parting
from farm.judging.causes.renames import names_as_in
from farm.judging.causes.run import Item, Run
from farm.judging.causes.values import Values
from farm.model.causes import Cause, Comparison, ModuleRow
from farm.util.text import plural

Record = dict[str, Any]
_TRUSTED_RUNS, _MAX_CAUSES, _MAX_DIFFERENCES = 3, 10, 200
# These may change because something before them did, so each is a cause only at the place where the runs part.
_MAY_FOLLOW = ("argument", "loss scale")
_ENVIRONMENT = ("environment", "variable")
# These steer a buffer, and so show only when the model is evaluated.
_FOR_EVALUATION = ("momentum", "track_running_stats")


def compare(record: Record, others: Mapping[str, Record]) -> Comparison:
    """`others` has the trusted records by their runs' ids, oldest first."""
    usable = {name: each for name, each in others.items() if each.get("format") == record.get("format") == FORMAT}
    against = list(usable)[-_TRUSTED_RUNS:]
    if not against:
        return Comparison(summary="no trusted run has a record to compare with", notes=_limits(record))
    trusted = [Run(usable[name], names_as_in(record["modules"], usable[name]["modules"])) for name in reversed(against)]
    found = _Comparer(Run(record), trusted).comparison()
    return replace(found, against=against, notes=_limits(record) + found.notes)


def _limits(record: Record) -> list[str]:
    updates = record.get("updates", ())
    limits = {
        "compiled": "torch.compile is in use, so a compiled model is recorded at its boundary, and not inside",
        "cut": "the model is so large that only its first modules are recorded",
    }
    return [words for flag, words in limits.items() if any(each.get(flag) for each in updates)]


class _Comparer:
    def __init__(self, run: Run, trusted: Sequence[Run]) -> None:
        self._run, self._trusted, self._values = run, trusted, Values(run, trusted)
        self._updates = run.updates[: len(trusted[0].updates)]
        self._parting = find_parting(self._values)
        self._changes = find_changes(run, trusted)
        self._states = {each.state for item in self._results() for each in self._values.of(item).values()}
        self._is_exact = "varies" not in self._states and (self._parting is None or self._parting.is_exact)
        self._unmoved = self._modules_with_the_same_output()

    def _results(self) -> list[Item]:
        return [item for update in self._updates for item in update.of_kind("backward", "gradients", "step")]

    def _modules_with_the_same_output(self) -> set[str]:
        run, same, other = self._run, set[str](), set[str]()
        for item in self._updates[0].of_kind("call"):
            state = self._values.overall(item).state if self._values.of(item) else None
            (same if state in ("identical", "noise") else other if state else set()).add(item.name)
        same -= other
        # A module that only one of the runs has, or that is never called, can act only through its parent.
        modules = [each for one in (self._trusted[0], run) for each in one.modules.values()]
        return same | {
            each.name for each in modules if each.name not in other and any(up.name in same for up in each.ancestors())
        }

    def _had_no_effect(self, change: Change) -> bool:
        all_same = bool(self._states) and self._states <= {"identical", "noise"}
        if change.kind in (*OF_MODULES, "config", "losses", "loss", "autocast") and change.name not in _FOR_EVALUATION:
            # A parameter that is new or gone may change nothing until it has been trained.
            return all_same or (
                change.kind in OF_MODULES and change.kind != "shape" and set(change.owners) <= self._unmoved
            )
        if change.kind == "loop":
            without = [[name for name in each.value if name != "zero_grad"] for each in (change.now, change.then)]
            return all_same and len(self._updates) > 1 and without[0] == without[1]
        return change.kind in ("precision", "loss scale") and self._states == {"identical"}

    def comparison(self) -> Comparison:
        run = self._run
        effective = [each for each in self._changes if each.kind not in _ENVIRONMENT and not self._had_no_effect(each)]
        causes = self._in_first_updates(effective)
        causes += self._afterwards(causes)
        outcome, summary = self._outcome(causes)
        causes += [each.cause(run) for each in self._changes if each.kind in _ENVIRONMENT]
        causes = sorted(causes, key=lambda each: each.part == "unknown")[:_MAX_CAUSES]
        said = {(each.part, each.where) for each in causes}
        differences = [each for each in self._differences() if (each.part, each.where) not in said]
        notes = [] if self._is_exact else [_NOT_SEEDED]
        if len(differences) > _MAX_DIFFERENCES:
            notes.append(f"{len(differences) - _MAX_DIFFERENCES} more differences are left out")
        return Comparison(
            outcome=outcome,
            summary=summary,
            updates=len(self._updates),
            causes=causes,
            differences=differences[:_MAX_DIFFERENCES],
            modules=self._rows(),
            notes=notes,
        )

    def _in_first_updates(self, changes: list[Change]) -> list[Cause]:
        run, parting = self._run, self._parting
        apart = [each for each in changes if each.kind not in _MAY_FOLLOW]
        if parting is None and self._is_exact:
            return [each.cause(run) for each in apart]
        if parting and self._is_exact:
            explaining = self._explaining(parting, changes)
            if explaining or not parting.is_redrawn:
                others = [each for each in apart if each not in explaining and each.kind not in ("function", "clip")]
                lead = [self._placed(each.cause(run), parting) for each in explaining[:1]] or [parting.cause]
                return lead + [each.cause(run) for each in (*explaining[1:], *others)]
        # With other random numbers, what is certain comes first, and then what has only changed in size.
        shifted = find_parting(Values(run, self._trusted, exact=False)) if parting and parting.is_redrawn else parting
        early = bool(shifted and shifted.cause.part in ("data", "model"))
        redrawn = [parting.cause] if parting and parting is not shifted else []
        found = [shifted.cause] if shifted else []
        return [each.cause(run) for each in apart] + found * early + self._edited() + redrawn + found * (not early)

    def _explaining(self, parting: Parting, changes: list[Change]) -> list[Change]:
        kinds = parting.kinds
        if parting.item and parting.item.update > 1 and parting.item.kind in ("call", "loss", "backward"):
            # An earlier step may have moved the weights otherwise, by too little to show until now.
            kinds = ("held", "optimizer", "group", "pace", "scheduler", *kinds)
        found = [
            each
            for each in changes
            if each.kind in kinds and (each.kind not in OF_MODULES or not parting.modules.isdisjoint(each.owners))
        ]
        if parting.item is None:
            # Of all that a model is built from, only what changes its parameters can change their initial values.
            reshaped = {owner for each in found if each.kind == "shape" for owner in each.owners}
            with_weights = {
                each.name
                for one in (self._run, self._trusted[0])
                for each in one.modules.values()
                for _ in each.weights
            }
            with_weights |= {
                up.name
                for one in (self._run, self._trusted[0])
                for each in one.owners.values()
                for up in each.ancestors()
            }
            found = [
                each
                for each in found
                if not reshaped.isdisjoint(each.owners)
                or each.kind in ("dtype", "config")
                or (each.kind == "type" and not with_weights.isdisjoint(each.owners))
            ]
            kinds = ("dtype", "config", *kinds)
        return sorted(found, key=lambda each: kinds.index(each.kind))

    def _placed(self, cause: Cause, parting: Parting) -> Cause:
        """Adds where the runs part to a change that does not say so itself."""
        place = parting.cause.where
        if (parting.item is None or parting.item.kind == "call") and place not in cause.message:
            cause.message += f"; the runs part at `{place}`"
        if not cause.source or (parting.is_edited and cause.part == "forward"):
            cause.source, cause.last_line = parting.cause.source, parting.cause.last_line
        return cause

    def _edited(self) -> list[Cause]:
        """One cause for each class whose code has changed, and one for the script's if it runs other operators."""
        run, then, found = self._run, self._trusted[0], {}
        for item in self._updates[0].of_kind("call", "backward"):
            earlier = self._values.earlier(item)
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
        return list(found.values())

    def _afterwards(self, early: list[Cause]) -> list[Cause]:
        run, trusted = self._run, self._trusted
        found = list(later.state_causes(run, trusted))
        if not any(each.part in ("optimizer", "schedule") for each in early):
            found += filter(None, [later.schedule_cause(run, trusted)])
        if self._parting:
            return sorted(found, key=lambda each: each.step or 0)
        unexplained = later.unexplained_parting(run, trusted) if self._is_exact else None
        parts_at = unexplained.step if unexplained else None
        data = later.data_cause(run, trusted)
        found = sorted([*found, *filter(None, [data])], key=lambda each: each.step or 0)
        before = [each for each in found if (each.step or 0) <= (parts_at or math.inf)]
        if early or (before and before[0] is not data):
            # Another batch may follow from any change, through the random generator.
            return [each for each in found if each is not data]
        drift = list(later.own_drift(run, trusted, parts_at)) if unexplained or not self._is_exact else []
        if before and (shift := next((each for each in drift if each.part == "data"), None)):
            before[0].message += f"; {shift.message}"
            drift.remove(shift)
        after = [each for each in found if each not in before and each is not data]
        return before + drift + ([unexplained] if unexplained and not (before or drift) else []) + after

    def _outcome(self, causes: list[Cause]) -> tuple[Any, str]:
        span = f"the first {plural(len(self._updates), 'update')}"
        if causes:
            place = f"`{causes[0].where}`" if causes[0].where else f"update {causes[0].step}"
            part = "" if causes[0].part == "unknown" else f" ({causes[0].part})"
            return "different", f"first differs at {place}{part}: {causes[0].message}"
        if not self._is_exact or not self._states:
            return "unknown", "no setting differs, but the values cannot be compared: the runs do not repeat each other"
        if self._states != {"identical"}:
            calls = (item for update in self._updates for item in update.items.values())
            first = next(item for item in calls if self._values.overall(item).state != "identical")
            places = {"gradients": "the backward pass", "step": "the optimizer's step", "batch": "the data"}
            place = (
                f"`{self._run.modules[first.name].label}`"
                if first.kind == "call"
                else places.get(first.kind, "the loss")
            )
            return "noise", f"within float noise in {span}, from {place} on"
        if not later.curves_are_identical(self._run, self._trusted[0]):
            return "noise", f"bit-identical in {span}, and within float noise after them"
        losses = len(self._run.curve("loss").keys() & self._trusted[0].curve("loss").keys())
        beyond = f", and in the loss of all {losses} that were compared" if losses > len(self._updates) else ""
        return "identical", f"bit-identical in {span}{beyond}"

    def _differences(self) -> Iterator[Cause]:
        run, values = self._run, self._values
        yield from (each.cause(run) for each in self._changes)
        yield from self._edited()
        if self._parting:
            yield self._parting.cause
        parts = {"batch": "data", "call": "forward", "loss": "loss", "backward": "loss", "gradients": "backward"}
        update = next(
            (each for each in self._updates if self._parting and each.number == self._parting.cause.step), None
        )
        for item in update.items.values() if update else ():
            if names := [name for name, each in values.of(item).items() if each.differs and not item.occurrence]:
                where = run.modules[item.name].label if item.kind == "call" else item.name or item.kind
                earlier = values.earlier(item)[0].values
                known = names[0] in item.values and names[0] in earlier
                how = item.values[names[0]].describe_against(earlier[names[0]]) if known else ""
                subject = {"call": f"the output of `{where}`", "backward": "the loss", "step": "the optimizer's step"}
                subject |= {
                    "gradients": f"the gradient of {plural(len(names), 'parameter')}",
                    "loss": f"{where}'s input",
                }
                said = f"{subject.get(item.kind, 'the batch')} differs" + (
                    f" ({how})" if how and item.kind == "call" else ""
                )
                yield Cause(part=parts.get(item.kind, "optimizer"), where=where, step=item.update, message=said)

    def _rows(self) -> list[ModuleRow]:
        parting, values, rows = self._parting, self._values, dict[str, ModuleRow]()
        update = next(
            (each for each in self._updates if parting and each.number == parting.cause.step), self._updates[0]
        )
        update = update if update.has_detail else self._updates[0]
        for item in _as_they_began(update.of_kind("call")):
            module, found = self._run.modules[item.name], values.overall(item)
            state: Any = "new" if not values.earlier(item) else "follows" if found.differs else found.state
            if parting and parting.item and parting.item.kind == "call" and parting.cause.where == module.label:
                state = "parts"
            distance = found.distance if math.isfinite(found.distance) and state != "new" else None
            source = code_change(module, self._run, self._trusted[0]).source
            row = ModuleRow(name=module.label, type=module.type, depth=len(list(module.ancestors())), source=source)
            rows.setdefault(item.name, replace(row, state=state, distance=distance))
        return list(rows.values())


def _as_they_began(calls: list[Item]) -> list[Item]:
    """Calls are recorded as they end, which puts a module after its parts."""
    ordered: dict[int, Item] = {}
    for call in calls:
        chain = [call]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        for each in reversed(chain):
            ordered.setdefault(id(each), each)
    return list(ordered.values())


_NOT_SEEDED = "the runs draw other random numbers, so only settings and sizes are compared; `seed: N` would show more"
