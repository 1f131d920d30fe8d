"""Finds the settings that differ from the trusted runs', and puts each change into words."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from farm.judging.causes.run import Run
from farm.judging.causes.settings import Key, Setting, settings_of
from farm.model.causes import Cause
from farm.util.text import plural, show_names

LAST_GOOD = "in the last good run"
PARTS = {
    "loader": "data",
    "type": "model",
    "module": "model",
    "config": "model",
    "shape": "model",
    "trainable": "model",
    "dtype": "precision",
    "autocast": "precision",
    "precision": "precision",
    "mode": "forward",
    "argument": "forward",
    "function": "forward",
    "losses": "loss",
    "loss": "loss",
    "wrapper": "ranks",
    "ranks": "ranks",
    "loss scale": "precision",
    "loop": "backward",
    "clip": "backward",
    "held": "optimizer",
    "optimizer": "optimizer",
    "group": "optimizer",
    "pace": "schedule",
    "scheduler": "schedule",
    "environment": "environment",
    "variable": "environment",
}
"""Each kind of setting, in the order of the data flow, with the part of training that it belongs to."""
OF_MODULES = ("type", "module", "shape", "mode", "argument", "function")
"""The kinds whose whole effect shows in their module's output."""
# For these kinds, a setting that one run lacks is a change. Others come and go with their owner.
_ABSENT = {"type": None, "shape": None, "variable": None, "held": False}


@dataclass
class Change:
    """One change to a setting, which may have been made to several modules or parameters at once."""

    kind: str
    name: str
    owners: list[str]
    now: Setting
    then: Setting

    def cause(self, run: Run, since: str = LAST_GOOD) -> Cause:
        where, message = _WORDS.get(self.kind, _plain)(self, run, since)
        part = "loss" if self.kind in OF_MODULES and _is_loss(run, self.owners[0]) else PARTS[self.kind]
        source = self.now.source or self.then.source
        if self.kind == "loop":
            source = json.loads(self.now.where).get(where.partition(",")[0], "")
        return Cause(part=part, where=where, step=self.now.update, message=message, source=source)


def _is_loss(run: Run, name: str) -> bool:
    return name in run.modules and run.modules[name].type.endswith(("Loss", "Criterion"))


def find_changes(run: Run, trusted: Sequence[Run]) -> list[Change]:
    """`trusted` is newest first. A setting on which the last two disagree, or that one of them had too, is noise."""
    now, earlier = settings_of(run), [settings_of(each) for each in trusted]
    all_stepped = {key for key in now if key.kind == "optimizer"} == {
        key for key in earlier[0] if key.kind == "optimizer"
    }
    found: dict[tuple[str, ...], Change] = {}
    for key in dict.fromkeys([*now, *earlier[0]]):
        absent = Setting(_ABSENT[key.kind]) if key.kind in _ABSENT else None
        new, old = now.get(key, absent), earlier[0].get(key, absent)
        if new is None or old is None or new.value == old.value or not _counts(key, run, trusted[0], all_stepped):
            continue
        others = [setting.value for each in earlier[1:] if (setting := each.get(key, absent))]
        if new.value in others or (others and others[0] != old.value):
            continue
        # A layer's name says nothing here, so the same change to several is one change.
        apart = key.owner if key.kind in ("loss", "optimizer", "clip") else ""
        name = "" if key.kind in ("trainable", "dtype") else key.name
        group = key.kind, apart, name, repr(new.value), repr(old.value)
        owner = key.owner if name == key.name else ".".join(filter(None, (key.owner, key.name)))
        found.setdefault(group, Change(key.kind, name, [], new, old)).owners.append(owner)
    return sorted(found.values(), key=lambda each: list(PARTS).index(each.kind))


def _counts(key: Key, run: Run, then: Run, all_stepped: bool) -> bool:
    """Leaves out what another change says better, such as each parameter of a module that was removed."""
    if key.kind == "held":
        # A frozen parameter is rightly left out, and a record that was cut short may lack an optimizer.
        return all_stepped and key.owner in run.trainable and key.owner in then.trainable
    if key.kind == "type" and (key.owner not in run.modules or key.owner not in then.modules):
        has, lacks = (run, then) if key.owner in run.modules else (then, run)
        parent = has.modules[key.owner].parent
        return parent is not None and parent.name in lacks.modules
    return key.kind != "shape" or (key.owner in run.modules and key.owner in then.modules)


def show(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(show, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _labels(change: Change, run: Run) -> list[str]:
    return [run.modules[name].label if name in run.modules else name for name in change.owners]


def _named(change: Change, run: Run) -> str:
    first, *others = _labels(change, run)
    quoted = first if first == "the script" else f"`{first}`"
    return quoted + (f" and {len(others)} more" if others else "")


def _is_now(change: Change, since: str) -> str:
    return f"is {show(change.now.value)}; it was {show(change.then.value)} {since}"


def _plain(change: Change, run: Run, since: str) -> tuple[str, str]:
    name = change.name.removeprefix("package ")
    if change.kind == "variable":
        now, then = (show("not set" if each.value is None else each.value) for each in (change.now, change.then))
        return name, f"{name} is {now}; it was {then} {since}"
    return name, f"{name} {_is_now(change, since)}"


def _loader(change: Change, run: Run, since: str) -> tuple[str, str]:
    name = "the number of samples" if change.name == "samples" else f"the loader's {change.name}"
    shuffles = {change.now.value, change.then.value} == {"RandomSampler", "SequentialSampler"}
    effect = f", so it {'now' if change.now.value == 'RandomSampler' else 'no longer'} shuffles" if shuffles else ""
    return f"loader: {change.name}", f"{name} {_is_now(change, since)}{effect}"


def _type(change: Change, run: Run, since: str) -> tuple[str, str]:
    now, then, named = change.now.value, change.then.value, _named(change, run)
    if now is None:
        return change.owners[0], f"the model no longer has {named}, a {then} {since}"
    said = f"the model has a new {now}, {named}" if then is None else f"{named} is a {now}; it was a {then} {since}"
    return _labels(change, run)[0], said


def _module(change: Change, run: Run, since: str) -> tuple[str, str]:
    module = run.modules[change.owners[0]]
    kind = f" ({module.type})" if module.name else ""
    return f"{module.label}: {change.name}", f"{change.name} of {_named(change, run)}{kind} {_is_now(change, since)}"


def _shape(change: Change, run: Run, since: str) -> tuple[str, str]:
    def state(value: str | None) -> str:
        return "absent" if value is None else value if value.startswith("tied") else f"of shape {value}"

    where = run.modules[change.owners[0]].full_name(change.name)
    now, then = state(change.now.value), state(change.then.value)
    return where, f"the {change.name} of {_named(change, run)} is {now}; it was {then} {since}"


def _parameters(change: Change) -> str:
    return f"{plural(len(change.owners), 'parameter')} ({show_names(change.owners, 4)})"


def _trainable(change: Change, run: Run, since: str) -> tuple[str, str]:
    now, then = ("trainable", "frozen") if change.now.value else ("frozen", "trainable")
    return change.owners[0], f"now {now}: {_parameters(change)}, {then} {since}"


def _dtype(change: Change, run: Run, since: str) -> tuple[str, str]:
    return change.owners[0], f"the dtype of {_parameters(change)} {_is_now(change, since)}"


def _autocast(change: Change, run: Run, since: str) -> tuple[str, str]:
    return "autocast", f"autocast around {_named(change, run)} {_is_now(change, since)}"


def _mode(change: Change, run: Run, since: str) -> tuple[str, str]:
    # Calls are listed as they end, but the outermost module is the one whose mode was set.
    change.owners.sort(key=lambda name: name.count(".") + bool(name))
    kinds = Counter(run.modules[name].type for name in change.owners)
    kind = f" ({next(iter(kinds))})" if len(kinds) == 1 else ""
    said = f"runs in {change.now.value} mode; it ran in {change.then.value} mode {since}"
    return _labels(change, run)[0], f"{_named(change, run)}{kind} {said}"


def _argument(change: Change, run: Run, since: str) -> tuple[str, str]:
    return _labels(change, run)[0], f"{change.name} in the call of {_named(change, run)} {_is_now(change, since)}"


def _function(change: Change, run: Run, since: str) -> tuple[str, str]:
    function, option = change.name.partition("#")[0], change.name.rpartition(":")[2]
    said = f"{_named(change, run)} calls {function} with {option}={show(change.now.value)}"
    return f"{_labels(change, run)[0]}: {function}", f"{said}; it was {show(change.then.value)} {since}"


def _losses(change: Change, run: Run, since: str) -> tuple[str, str]:
    now, then = (" and ".join(each.value) or "none of torch's" for each in (change.now, change.then))
    return now if change.now.value else then, f"the loss function is {now}; it was {then} {since}"


def _loss(change: Change, run: Run, since: str) -> tuple[str, str]:
    function = change.owners[0].partition("#")[0]
    return f"{function}: {change.name}", f"{change.name} of {function} {_is_now(change, since)}"


def _wrapper(change: Change, run: Run, since: str) -> tuple[str, str]:
    how = "is now called through" if change.now.value else "is no longer called through"
    return (
        "DistributedDataParallel",
        f"{_named(change, run)} {how} its DDP wrapper, which averages the ranks' gradients",
    )


def _loss_scale(change: Change, run: Run, since: str) -> tuple[str, str]:
    return "GradScaler", f"the loss scale {_is_now(change, since)}"


def _loop(change: Change, run: Run, since: str) -> tuple[str, str]:
    def calls(order: list[str]) -> str:
        runs = [(name, len(list(group))) for name, group in groupby(order)]
        return show_names((name if count == 1 else f"{name} x{count}" for name, count in runs), 12)

    now, then = change.now.value, change.then.value
    recounted = [name for name in dict.fromkeys([*now, *then]) if now.count(name) != then.count(name)]
    moved = [name for pair in zip(now, then, strict=False) if pair[0] != pair[1] for name in pair][:2]
    said = f"an update calls {calls(now)}; it called {calls(then)} {since}"
    if recounted == ["backward"]:
        said = (
            f"gradients accumulate over {plural(now.count('backward'), 'micro-batch')}: ".replace("chs", "ches") + said
        )
    elif len(recounted) == 1 and recounted[0] not in now:
        said = f"{recounted[0]} is no longer called: {said}"
    return ", ".join(recounted or moved), said


def _clip(change: Change, run: Run, since: str) -> tuple[str, str]:
    name = "the limit" if change.name == "limit" else "the number of parameters"
    return f"{change.owners[0]}: {change.name}", f"{name} of {change.owners[0]} {_is_now(change, since)}"


def _held(change: Change, run: Run, since: str) -> tuple[str, str]:
    how = "an optimizer now holds" if change.now.value else "no optimizer holds"
    return change.owners[0], f"{how} {_parameters(change)}, unlike {since}"


def _optimizer(change: Change, run: Run, since: str) -> tuple[str, str]:
    return change.now.value, f"the optimizer {_is_now(change, since)}"


def _group(change: Change, run: Run, since: str) -> tuple[str, str]:
    name = "the learning rate (lr)" if change.name == "lr" else change.name
    by_type = defaultdict(list)
    for owner in change.owners:
        by_type[run.owners[owner].type].append(owner)
    if len(change.owners) < len(run.trainable):
        name += f" for {_parameters(change)}" + (f", all of {next(iter(by_type))}," if len(by_type) == 1 else "")
    return change.now.where, f"{name} {_is_now(change, since)}"


def _pace(change: Change, run: Run, since: str) -> tuple[str, str]:
    said = f"the learning rate scheduler takes {plural(change.now.value, 'step')} for each update"
    return "scheduler.step", f"{said}; it took {change.then.value} {since}"


def _scheduler(change: Change, run: Run, since: str) -> tuple[str, str]:
    return f"scheduler: {change.name}", f"the learning rate scheduler's {change.name} {_is_now(change, since)}"


_WORDS: dict[str, Callable[[Change, Run, str], tuple[str, str]]] = {
    "loader": _loader,
    "type": _type,
    "module": _module,
    "config": _module,
    "shape": _shape,
    "trainable": _trainable,
    "dtype": _dtype,
    "autocast": _autocast,
    "mode": _mode,
    "argument": _argument,
    "function": _function,
    "losses": _losses,
    "loss": _loss,
    "wrapper": _wrapper,
    "loss scale": _loss_scale,
    "loop": _loop,
    "clip": _clip,
    "held": _held,
    "optimizer": _optimizer,
    "group": _group,
    "pace": _pace,
    "scheduler": _scheduler,
}
