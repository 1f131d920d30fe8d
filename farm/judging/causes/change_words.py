"""Puts a changed setting into words."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from farm.judging.causes.changes import OF_MODULES, PARTS, Change
from farm.judging.causes.run import Run
from farm.model.causes import Cause
from farm.util.text import plural, show_names

LAST_GOOD = "in the last good run"


def describe(change: Change, run: Run, since: str = LAST_GOOD) -> Cause:
    where, message = _WORDS.get(change.kind, _plain)(change, run, since)
    owner = run.modules.get(change.owners[0]) if change.kind in OF_MODULES else None
    part = "loss" if owner and owner.is_loss else PARTS[change.kind]
    source = change.now.lines.get(where.partition(",")[0], "") or change.now.source or change.then.source
    return Cause(part=part, where=where, step=change.now.update, message=message, source=source)


def show(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(show, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _labels(change: Change, run: Run) -> list[str]:
    return [run.modules[name].label if name in run.modules else name for name in change.owners]


def _named(change: Change, run: Run) -> str:
    first, *others = _labels(change, run)
    quoted = first if first == "the script" else f"`{first}`"
    return quoted + (f" (and {len(others)} more)" if others else "")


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
    kind = f"the {module.type} " if module.name else ""
    return f"{module.label}: {change.name}", f"{change.name} of {kind}{_named(change, run)} {_is_now(change, since)}"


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
    change = replace(change, owners=sorted(change.owners, key=lambda name: name.count(".") + bool(name)))
    kinds = Counter(run.modules[name].type for name in change.owners)
    kind = f"the {next(iter(kinds))} " if len(kinds) == 1 and change.owners[0] else ""
    said = f"runs in {change.now.value} mode, and ran in {change.then.value} mode {since}"
    return _labels(change, run)[0], f"{kind}{_named(change, run)} {said}"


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
        said = f"the number of micro-batches that accumulate is {now.count('backward')}: {said}"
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
