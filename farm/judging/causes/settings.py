"""Lists all that a run's record holds besides tensors' values. Most of it is the same however a script is seeded."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from farm.judging.causes.run import Item, Run, Update

# These choose among implementations of the same arithmetic.
_IMPLEMENTATION = re.compile(r"foreach|fused|capturable|differentiable|inplace|_?stacklevel|gradient_checkpointing")
_BOOKKEEPING = re.compile(r"config\.(transformers_version|use_cache|name_or_path)|size_average|reduce|step")


class Key(NamedTuple):
    kind: str
    owner: str
    """The module, the parameter or the optimizer that it belongs to."""
    name: str = ""


class Setting(NamedTuple):
    value: Any
    source: str = ""
    update: int = 1
    where: str = ""
    """Where the user would look for it, if its key does not say."""
    lines: Mapping[str, str] = {}
    """For the calls of a loop, the line of each."""


Settings = Iterator[tuple[Key, Setting]]


def settings_of(run: Run) -> dict[Key, Setting]:
    """Where a setting is seen more than once, the first counts."""
    found: dict[Key, Setting] = {}
    parts = [_of_process(run), _of_model(run)]
    for update in run.updates:
        parts += [_of_passes(run, update), _of_loop(update), _of_optimizers(run, update)]
    for part in parts:
        for key, setting in part:
            if key not in found and not (_IMPLEMENTATION.fullmatch(key.name) or _BOOKKEEPING.fullmatch(key.name)):
                found[key] = setting
    return found


def _of_process(run: Run) -> Settings:
    for name, value in run.record.get("environment", {}).items():
        kind = "variable" if name.startswith("$") else "ranks" if name == "the number of ranks" else "environment"
        yield Key(kind, "", name), Setting(value)
    for name, value in run.record.get("precision", {}).items():
        yield Key("precision", "", name), Setting(value)


def _of_model(run: Run) -> Settings:
    for module in run.modules.values():
        built = next((each.built for each in (module, *module.ancestors()) if each.built), "")
        yield Key("type", module.name), Setting(module.type, built)
        for name, value in module.settings.items():
            yield Key("config" if name.startswith("config.") else "module", module.name, name), Setting(value, built)
        for own, weights in module.weights.items():
            yield Key("shape", module.name, own), Setting(weights.shape, built)
            yield Key("dtype", module.name, own), Setting(weights.dtype)
            yield Key("trainable", module.name, own), Setting(own not in module.frozen)
        for own, other in module.tied.items():
            yield Key("shape", module.name, own), Setting(f"tied to `{other}`", built)


def _of_passes(run: Run, update: Update) -> Settings:
    def setting(item: Item, value: Any, source: str = "") -> Setting:
        return Setting(value, source or item.line, update.number)

    for item in update.of_kind("batch")[:1]:
        for name, value in item.fields["loader"].items():
            yield Key("loader", "", name), setting(item, value)
    for item in update.of_kind("call"):
        yield Key("mode", item.name), setting(item, "eval" if item.fields.get("eval") else "train")
        for name, flag in item.fields.get("flags", {}).items():
            yield Key("argument", item.name, name), setting(item, flag)
        if not item.fields["depth"]:
            yield Key("autocast", item.name), setting(item, item.fields.get("autocast"))
            yield Key("wrapper", item.name), setting(item, item.fields.get("wrapper") == "DistributedDataParallel")
    for item in update.of_kind("call", "backward"):
        counts: Counter[str] = Counter()
        owner = item.name if item.kind == "call" else "the script"
        called = Counter(name for name, _, _ in item.fields.get("functions", ()))
        for name, options, line in item.fields.get("functions", ()):
            counts[name] += 1
            # Calls are matched by their order, which means nothing once their number has changed.
            place = f"{name}#{counts[name]}/{called[name]}"
            for option, value in options.items():
                if not _IMPLEMENTATION.fullmatch(option):
                    yield Key("function", owner, f"{place}:{option}"), setting(item, value, line)
    losses = update.of_kind("loss")
    if update.of_kind("backward") and update.of_kind("call") and not update.is_compiled:
        line = losses[0].line if losses else ""
        yield Key("losses", ""), Setting(sorted({each.name for each in losses}), line, update.number)
    for item in losses:
        for name, value in item.fields["options"].items():
            yield Key("loss", f"{item.name}#{item.occurrence}", name), setting(item, value)


def _of_loop(update: Update) -> Settings:
    items = update.of_kind("backward", "loop", "step")
    for item in update.of_kind("loop"):
        options = dict(item.fields["options"])
        source = options.pop("built", "") or item.line
        for name, value in options.items():
            yield Key("scheduler" if item.name == "scheduler.step" else "clip", item.name, name), Setting(value, source)
    # What follows a step is recorded with the next update, so only a later update shows a whole round of the loop.
    if not update.is_whole and update.number > 1:
        return
    steps = [each for each in items if each.name == "scheduler.step"]
    if update.number > 1:
        yield Key("pace", ""), Setting(len(steps), steps[-1].line if steps else "", update.number)
    names = [each.name or each.kind for each in items if each.name != "scheduler.step"]
    # A framework may clear gradients twice in a row.
    order = [name for name, calls in groupby(names) for _ in ([name] if name == "zero_grad" else calls)]
    if update.number == 1:
        # Gradients are clear at the start, so it is all one whether the first update begins with `zero_grad`.
        order = order[order[:1] == ["zero_grad"] :]
    lines = {each.name or each.kind: each.line for each in items}
    yield Key("loop", "", str(min(update.number, 2))), Setting(order, "", update.number, lines=lines)


def _of_optimizers(run: Run, update: Update) -> Settings:
    for item in update.of_kind("step"):
        fields = item.fields
        owner, built = str(fields["optimizer"]), fields["built"] or item.line
        yield Key("optimizer", owner), Setting(fields["class"], built, update.number)
        yield Key("loss scale", owner), Setting(fields.get("loss_scale", "off"), item.line, update.number)
        for place, (group, members) in enumerate(zip(fields["groups"], fields["members"], strict=True)):
            # With a schedule, the rate that the user chose is `initial_lr`, and `lr` follows from the two.
            group = group | {"lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
            for name in map(run.name_of, filter(None, members)):
                yield Key("held", name), Setting(True, built, update.number)
                for setting, value in group.items():
                    yield Key("group", name, setting), Setting(value, built, update.number, f"group {place}: {setting}")
