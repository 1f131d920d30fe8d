"""Finds what a run did differently when it was stopped than at its own start, which trusted runs have vouched for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from farm.judging.causes.change_words import LAST_GOOD, describe, show
from farm.judging.causes.changes import find_changes
from farm.judging.causes.code_changes import operator_change
from farm.judging.causes.partings.search import find_input_shift
from farm.judging.causes.run import Run, Update
from farm.judging.causes.values import Values
from farm.model.causes import Cause

_WITHIN_A_PASS = ("autocast", "mode", "argument", "function", "losses", "loss", "wrapper", "clip", "loader")
_THEN = "when the run began"


def own_drift(run: Run, trusted: Sequence[Run], update: int | None) -> list[Cause]:
    """`update` is where the curves part, if that is known."""
    causes = [*_in_settings(run, trusted), *(_in_last_pass(run, run.again) if run.again else ())]
    return [replace(each, step=update or (run.again.number if run.again else None)) for each in causes]


def _in_settings(run: Run, trusted: Sequence[Run]) -> Iterator[Cause]:
    """A module's attribute that the trusted runs change too is a counter or a cache, and not a setting."""
    usual = [each.changed_settings for each in trusted if "closing" in each.record]
    for name, settings in run.changed_settings.items() if usual else ():
        module = run.modules[name]
        for setting, value in settings.items():
            if not any(setting in each.get(name, ()) for each in usual):
                change = f"from {show(module.settings.get(setting))} to {show(value)}"
                said = f"{setting} of `{module.label}` has changed {change} during the run, unlike {LAST_GOOD}"
                yield Cause(part="model", where=f"{module.label}: {setting}", message=said)


def _in_last_pass(run: Run, last: Update) -> Iterator[Cause]:
    late, early = run.with_only(last), [run.with_only(each) for each in reversed(run.updates)]
    detailed = [each for each in early if each.updates[0].has_detail] or early
    yield from (describe(each, late, _THEN) for each in find_changes(late, detailed) if each.kind in _WITHIN_A_PASS)
    if shift := find_input_shift(Values(late, early, exact=False)):
        yield shift
    for item in last.of_kind("call", "backward"):
        # Operators are counted in the first two updates.
        earlier = [each.items[item.key] for each in run.updates[:2] if item.key in each.items]
        if earlier and "operators" in item.fields and all(operator_change(item, each) for each in earlier):
            part, where = ("forward", run.modules[item.name].label) if item.kind == "call" else ("loss", "the loss")
            subject = f"`{where}`" if item.kind == "call" else where
            said = f"{subject} is computed otherwise than {_THEN}: {operator_change(item, earlier[0])}"
            yield Cause(part=part, where=where, message=said, source=item.line)
            return
