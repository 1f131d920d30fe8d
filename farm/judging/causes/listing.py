"""Lists all that differs in the recorded updates, for those who want more than the causes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from farm.judging.causes.change_words import describe
from farm.judging.causes.code_changes import code_change
from farm.judging.causes.first_updates import FirstUpdates
from farm.judging.causes.partings.parting import differing, in_brackets
from farm.judging.causes.run import Item, Update
from farm.model.causes import Cause, ModuleRow

_SUBJECTS = {
    "batch": ("data", "the batch differs"),
    "call": ("forward", "the output of `{where}` differs"),
    "loss": ("loss", "the arguments of {where} differ"),
    "backward": ("loss", "the loss differs"),
    "gradients": ("backward", "the gradients differ"),
    "step": ("optimizer", "the optimizer's step differs"),
}


def _update_of_parting(first: FirstUpdates) -> Update | None:
    return next((each for each in first.updates if first.parting and each.number == first.parting.cause.step), None)


def differences(first: FirstUpdates) -> Iterator[Cause]:
    run, values, update = first.run, first.values, _update_of_parting(first)
    yield from (describe(each, run) for each in first.changes)
    yield from first.edits()
    if first.parting:
        yield first.parting.cause
    for item in update.items.values() if update else ():
        if not item.occurrence and (names := differing(values.of(item))):
            where = run.modules[item.name].label if item.kind == "call" else item.name or item.kind
            part, said = _SUBJECTS[item.kind]
            said = said.format(where=where)
            if item.kind == "call":
                said += in_brackets(item.values[names[0]].describe_against(values.earlier(item)[0].values[names[0]]))
            yield Cause(part=part, where=where, step=item.update, message=said)


def module_rows(first: FirstUpdates) -> list[ModuleRow]:
    parting, values, rows = first.parting, first.values, dict[str, ModuleRow]()
    update = _update_of_parting(first)
    for item in _as_they_began((update if update and update.has_detail else first.updates[0]).of_kind("call")):
        module, found = first.run.modules[item.name], values.overall(item)
        state: Any = "new" if not values.earlier(item) else "follows" if found.differs else found.state
        if parting and parting.item and parting.item.kind == "call" and parting.cause.where == module.label:
            state = "parts"
        distance = found.distance if math.isfinite(found.distance) and state != "new" else None
        source = code_change(module, first.run, first.trusted[0]).source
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
