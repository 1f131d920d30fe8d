"""Follows the data flow to the first value that differs although all that went into it is the same."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

from farm.judging.causes.code_changes import call_change, code_change, operator_change
from farm.judging.causes.run import Item, Module, Update
from farm.judging.causes.summary import Summary, is_shifted
from farm.judging.causes.values import Likenesses, Values
from farm.model.causes import Cause
from farm.util.text import plural, show_names

_TARGETS = ("target", "targets", "labels")


@dataclass
class Parting:
    """Where two runs part."""

    cause: Cause
    """What can be said of it from the values alone."""
    kinds: tuple[str, ...]
    """The kinds of setting whose change could explain it, likeliest first."""
    item: Item | None = None
    modules: set[str] = field(default_factory=set)
    """The modules whose own settings could explain it."""
    is_exact: bool = True
    is_redrawn: bool = False
    """True if the values differ as other random draws would."""
    is_edited: bool = False
    """True if the code at this place has changed."""


def find_parting(values: Values) -> Parting | None:
    for update in values.run.updates[: len(values.trusted[0].updates)]:
        results = update.of_kind("backward", "gradients", "step")
        states = {each.state for item in results for each in values.of(item).values()}
        # What differs on the way to the same loss and gradients has had no effect.
        if states and states <= {"identical", "noise"}:
            continue
        if update is values.run.updates[0] and (found := _in_weights(values)):
            return found
        for item in update.items.values():
            if _entry_differs(values, item):
                return _at_entry(values, update, item)
            if values.overall(item).differs:
                item = _first_above_rounding(values, update, item)
                return _EXPLAIN[item.kind](values, update, item)
        # Random values drift apart after the first update, so their size says nothing then.
        if "varies" in states:
            return None
    return None


def find_input_shift(values: Values) -> Cause | None:
    """How the data of a run's one update differs in size from that of the others."""
    update = values.run.updates[0]
    for item in update.of_kind("batch", "call"):
        if item.kind == "batch" and values.overall(item).differs:
            return _at_batch(values, update, item).cause
        if item.kind == "call" and not item.parent:
            return _at_input(values, update, item).cause if _differing(values.inputs(item)) else None
    return None


def _differing(likenesses: Likenesses) -> list[str]:
    return [name for name, each in likenesses.items() if each.differs]


def _in_brackets(*words: str) -> str:
    return f" ({joined})" if (joined := "; ".join(filter(None, words))) else ""


def _then(*words: str) -> str:
    return "".join(f"; {each}" for each in words if each)


def _in_weights(values: Values) -> Parting | None:
    run, then = values.run, values.trusted[0]
    judged = values.weights()
    if not (names := _differing(judged)):
        return None
    shifted = [name for name in names if is_shifted(run.weights[name], [then.weights[name]], 1.1)]
    # Another way of drawing one tensor gives other draws to all that come after it.
    first, *others = shifted or names
    more = f" and {plural(len(others), 'more parameter')}" if others else ""
    module = run.owners[first]
    edits = [code_change(each, run, then, "__init__") for each in (module, *module.ancestors())]
    edit = next((each for each in edits if each.is_edited), edits[0])
    said = f"the initial values of `{first}`{more} differ"
    if shifted or run.weights[first].scale_against(then.weights[first]):
        said += _in_brackets(run.weights[first].describe_against(then.weights[first]))
    else:
        said += ", though not in size: the seed, the order of random draws or the initialisation has changed"
    cause = Cause(part="model", where=first, step=1, message=said + _then(edit.words))
    cause.source, cause.last_line = edit.source, edit.last_line
    modules = set(run.modules) | set(then.modules)
    kinds = ("dtype", "type", "module", "shape", "config")
    return Parting(cause, kinds, None, modules, judged[first].is_exact, not shifted, edit.is_edited)


def _first_above_rounding(values: Values, update: Update, item: Item) -> Item:
    """A small change may pass for noise where it is made, and grow from there."""
    found = values.overall(item)
    if not found.is_exact or math.isinf(found.distance):
        return item
    for earlier in update.items.values():
        if earlier is item or (
            earlier.kind == "call" and values.overall(earlier).distance > max(values.noise / 4, found.distance / 30)
        ):
            return earlier
    return item


def _how_samples_differ(item: Item, earlier: Item, name: str, now: Summary, then: Summary) -> str:
    ours, theirs = (each.fields.get("samples", {}).get(name, {}) for each in (item, earlier))
    if ours and ours.get("unordered") == theirs.get("unordered"):
        return "the same samples in another order"
    words = []
    if abs(ours.get("ignored", 0) - theirs.get("ignored", 0)) > 0.02:
        words.append(f"{ours.get('ignored', 0):.0%} of the labels are ignored, was {theirs.get('ignored', 0):.0%}")
    if ours and theirs and now.shape == then.shape and ours["distinct"] < 0.6 * theirs["distinct"]:
        words.append(f"{plural(ours['distinct'], 'distinct sample')}, was {theirs['distinct']}")
    return "; ".join(words) or now.describe_against(then)


def _field(name: str, item: Item) -> str:
    if not name.isdecimal():
        return f"`{name}`" if name else "its samples"
    roles = {"0": " (the inputs)", "1": " (the targets or labels)"} if item.values.keys() == {"0", "1"} else {}
    return f"field {name}{roles.get(name, '')}"


def _at_batch(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], _differing(values.of(item))
    hows = {name: _how_samples_differ(item, earlier, name, item.values[name], earlier.values[name]) for name in names}
    fields = " and ".join(_field(name, item) + _in_brackets(how) for name, how in hows.items())
    same = [_field(name, item) for name, each in values.of(item).items() if each.state == "identical"]
    rest = f", while {show_names(same)} is the same" if same else ""
    if len(names) > 1 and not same and not any(hows.values()):
        rest = ": it holds other samples, as after a change of order, shuffling or seed"
    said = f"the loader's batch differs in {fields}{rest}, from update {item.update}"
    cause = Cause(part="data", where=f"batch: {', '.join(names)}".removesuffix(": "), step=item.update, message=said)
    return Parting(cause, ("loader", "ranks"), item, is_exact=values.overall(item).is_exact)


def _entry_differs(values: Values, item: Item) -> bool:
    """True for the first call within an outermost one whose input has changed in size, or for that one itself."""
    return (
        item.kind == "call" and not values.overall(item).is_exact and bool(_differing(values.inputs(_outermost(item))))
    )


def _outermost(item: Item) -> Item:
    return _outermost(item.parent) if item.parent else item


def _at_entry(values: Values, update: Update, item: Item) -> Parting:
    return _at_input(values, update, _outermost(item))


def _at_input(values: Values, update: Update, item: Item) -> Parting:
    """The script itself gives a module another input."""
    earlier, name = values.earlier(item)[0], _differing(values.inputs(item))[0]
    module, calls = values.run.modules[item.name], update.of_kind("call")
    how = _in_brackets(_how_samples_differ(item, earlier, name, item.inputs[name], earlier.inputs[name]))
    follows_a_module = any(not each.parent and each.name != item.name for each in calls[: calls.index(item)])
    is_loss = module.type.endswith("Loss")
    part = "loss" if is_loss and name not in _TARGETS else "forward" if follows_a_module and not is_loss else "data"
    batch = " from the same batch" if update.of_kind("batch") and values.inputs(item)[name].is_exact else ""
    said = f"the script gives `{module.label}` another input `{name}`{how}{batch}, from update {item.update}"
    cause = Cause(part=part, where=f"{module.label}: {name}", step=item.update, message=said)
    cause.source, cause.last_line = item.fields.get("caller", (item.line, None))
    kinds = ("loader", "dtype", "autocast", "function")
    return Parting(cause, kinds, item, {"the script"}, values.inputs(item)[name].is_exact)


def _at_call(values: Values, update: Update, item: Item) -> Parting:
    blamed, receiver = item, None
    while _differing(values.inputs(blamed)):
        if blamed.parent is None or not values.earlier(blamed.parent):
            return _at_input(values, update, blamed)
        blamed, receiver = blamed.parent, blamed
    run, then, found = values.run, values.trusted[0], values.overall(item)
    module, earlier = run.modules[blamed.name], values.earlier(blamed)[0]
    called = f"`{module.label}`" + (f" ({module.type})" if module.name else "")
    if receiver:
        name = _differing(values.inputs(receiver))[0]
        how = receiver.inputs[name].describe_against(values.earlier(receiver)[0].inputs[name])
        said = f"{called} gives `{run.modules[receiver.name].label}` another `{name}`{_in_brackets(how)}"
    else:
        name = max(values.of(item), key=lambda each: values.of(item)[each].distance)
        said = f"{called} gives another output{_in_brackets(item.values[name].describe_against(earlier.values[name]))}"
    same = " from the same input and weights" if found.is_exact else ""
    edit, buffers = code_change(module, run, then), _changed_buffers(module, then.modules[module.name])
    ran = call_change(blamed, earlier, run, then) or operator_change(blamed, earlier)
    random = _draws_other_numbers(values, blamed) and not (edit.is_edited or ran)
    if buffers and not edit.is_edited:
        edit = code_change(module, run, then, "__init__")
    said += f"{same}, from update {item.update}"
    said += _then(buffers, ran, edit.words, "the random generator was in another state" * random)
    losses = [each for each in update.of_kind("loss") if values.earlier(each)]
    is_loss = module.type.endswith("Loss") or (not receiver and item.values[name].count == 1 and bool(losses))
    part = "loss" if is_loss else "model" if buffers else "forward"
    cause = Cause(part=part, where=module.label, step=item.update, message=said)
    cause.source, cause.last_line = edit.source, edit.last_line
    parts = {
        each.name
        for one in (run, then)
        for each in one.modules.values()
        if each.parent and each.parent.name == module.name
    }
    kinds = (
        "autocast",
        "dtype",
        *(("losses", "loss") if is_loss else ()),
        "type",
        "module",
        "shape",
        "mode",
        "function",
    )
    kinds += ("argument", *(() if edit.is_edited else ("config", "precision")))
    return Parting(cause, kinds, item, {module.name, *parts}, found.is_exact, is_edited=edit.is_edited)


def _changed_buffers(module: Module, earlier: Module) -> str:
    both = [(name, each, earlier.buffers[name]) for name, each in module.buffers.items() if name in earlier.buffers]
    names = [f"`{name}`" for name, now, then in both if now.distance(then) > 1e-6]
    return f"its buffer {show_names(names)} differs" if names else ""


def _draws_other_numbers(values: Values, item: Item) -> bool:
    outer = _outermost(item)
    drops = "Drop" in values.run.modules[item.name].type or "dropout" in str(item.fields.get("functions"))
    return drops and any(outer.fields.get("random") != each.fields.get("random") for each in values.earlier(outer)[:1])


def _at_loss(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], _differing(values.of(item))
    # The script's loss may begin with a module's, whose own input says more.
    words = []
    for name in names:
        how = item.values[name].describe_against(earlier.values[name])
        now, then = item.fields.get("ignored", 0), earlier.fields.get("ignored", 0)
        if name in _TARGETS and abs(now - then) > 0.02:
            how = f"{now:.0%} are ignored, was {then:.0%}"
        words.append(("other targets" if name in _TARGETS else f"another {name}") + _in_brackets(how))
    calls = list(update.items.values())
    inside = next((each for each in calls[calls.index(item) :] if each.kind in ("call", "backward")), item)
    if inside.kind == "call" and not inside.parent and _differing(values.inputs(inside)):
        return _at_input(values, update, inside)
    edit = (
        code_change(values.run.modules[inside.name], values.run, values.trusted[0]) if inside.kind == "call" else None
    )
    ran = operator_change(inside, values.earlier(inside)[0]) if values.earlier(inside) else ""
    said = (
        f"{item.name} gets {' and '.join(words)}, although the model's outputs are the same, from update {item.update}"
    )
    only_targets = set(names) <= set(_TARGETS) and not update.of_kind("batch")
    cause = Cause(part="data" if only_targets else "loss", where=f"{item.name}: {', '.join(names)}", step=item.update)
    cause.message = said + _then(ran, edit.words if edit else "")
    cause.source, cause.last_line = (
        (edit.source, edit.last_line) if edit and edit.is_edited else _script_of(update, item)
    )
    kinds = ("autocast", "losses", "loss", "function")
    return Parting(cause, kinds, item, {"the script", inside.name}, values.overall(item).is_exact)


def _script_of(update: Update, item: Item) -> tuple[str, int | None]:
    """The script's code from the model's call up to this item."""
    outer = next((each for each in update.of_kind("call") if not each.parent), None)
    if outer is None:
        return item.line, None
    (file, _, first), (other, _, last) = outer.line.rpartition(":"), item.line.rpartition(":")
    if "caller" in outer.fields and (file != other or not first.isdecimal() or not 0 <= int(last) - int(first) < 40):
        return outer.fields["caller"][0], outer.fields["caller"][1]
    return (outer.line, int(last)) if file and file == other and int(last) >= int(first) else (item.line, None)


def _at_backward(values: Values, update: Update, item: Item) -> Parting:
    earlier = values.earlier(item)[0]
    now, then = item.fields["loss"], earlier.fields["loss"]
    said = f"the loss is {now}" if isinstance(now, str) else f"the loss is {now:.6g}"
    if not isinstance(now, str) and not isinstance(then, str) and then:
        ratio = abs(now / then) or 1
        whole = max(ratio, 1 / ratio)
        is_scaled = abs(whole - round(whole)) < 1e-4 * whole
        said += f", {now / then:.4g} times the last good run's" if is_scaled else f", and was {then:.6g}"
        if is_scaled and len(update.of_kind("backward")) == round(whole) > 1:
            said += f" (gradients accumulate over {round(whole)} micro-batches, which it should be divided by once)"
    same = ", although the model's outputs are the same" * values.overall(item).is_exact
    cause = Cause(part="loss", where="the loss", step=item.update)
    cause.message = f"{said}{same}, from update {item.update}{_then(operator_change(item, earlier))}"
    cause.source, cause.last_line = _script_of(update, item)
    accumulates = len(update.of_kind("backward")) != len(values.trusted[0].updates[item.update - 1].of_kind("backward"))
    kinds = (*["loop"] * accumulates, "losses", "loss", "function", "ranks")
    return Parting(cause, kinds, item, {"the script"}, values.overall(item).is_exact)


def _common_factor(item: Item, earlier: Item, names: Iterable[str]) -> float | None:
    factors = [
        item.values[name].scale_against(earlier.values[name])
        for name in names
        if name in item.values and name in earlier.values
    ]
    known = [each for each in factors if each]
    return median(known) if len(known) > 0.7 * len(factors) and max(known) - min(known) < 0.01 * abs(known[0]) else None


def _at_gradients(values: Values, update: Update, item: Item) -> Parting:
    run, then, earlier = values.run, values.trusted[0], values.earlier(item)[0]
    names, is_exact = _differing(values.of(item)), values.overall(item).is_exact
    calls = {each.name: each for each in reversed(update.of_kind("call"))}
    places = {name: place for place, name in enumerate(reversed(calls))}
    # The backward pass meets the last layer first.
    names.sort(key=lambda name: -places.get(run.owners[name].name, -1) if name in run.owners else 0)
    lost = [name for name in names if name not in item.values]
    cause = Cause(part="backward", where="gradients", step=item.update, source=update.of_kind("backward")[-1].line)
    if lost:
        cause.where, said = lost[0], f"no gradient reaches {show_names(f'`{name}`' for name in lost)}"
    elif names == [""]:
        said = f"the gradients' norm is {item.fields['norm']}, and was {earlier.fields['norm']}"
    elif factor := _common_factor(item, earlier, names):
        which = "every gradient" if len(names) > 0.8 * len(item.values) else f"the gradient of {show_names(names)}"
        said = f"{which} is {factor:.4g} times what it was"
    elif len(names) > 0.9 * len(item.values):
        said = "all gradients differ"
    else:
        more = f" and {len(names) - 1} before it" if names[1:] else ""
        how = item.values[names[0]].describe_against(earlier.values[names[0]]) if names[0] in earlier.values else "new"
        cause.where, said = names[0], f"the gradient of `{names[0]}`{more} differs{_in_brackets(how)}"
    cause.message = f"{said}{', although the loss is the same' * is_exact}, from update {item.update}"
    for call in reversed(update.of_kind("call")):
        if (edit := code_change(module := run.modules[call.name], run, then)).is_edited:
            cause.where, cause.source, cause.last_line = module.label, edit.source, edit.last_line
            cause.message += f"; in `{module.label}`, {edit.words}" + " (is something detached?)" * bool(lost)
            break
    return Parting(
        cause, ("trainable", "shape", "loop", "loss scale", "wrapper", "ranks"), item, set(run.modules), is_exact
    )


def _at_step(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], _differing(values.of(item))
    cause = Cause(
        part="optimizer", where=item.fields["class"], step=item.update, source=item.fields["built"] or item.line
    )
    is_exact = values.overall(item).is_exact
    if "" in names:
        now, then = (each.fields["norm"] for each in (item, earlier))
        norms = f"is {now}, and was {then}" if str in (type(now), type(then)) else f"is {now:.4g}, and was {then:.4g}"
        cause.part, cause.where, cause.source = "backward", "gradients", item.line
        cause.message = f"gradients are clipped or scaled otherwise before the step: their norm {norms}"
        return Parting(cause, ("held", "loop", "clip", "loss scale"), item, is_exact=is_exact)
    rates = [[group.get("lr") for group in each.fields["groups"]] for each in (item, earlier)]
    if len(rates[0]) == len(rates[1]) and (
        pair := next((each for each in zip(*rates, strict=True) if each[0] != each[1]), None)
    ):
        cause.part, cause.where = "schedule", "lr"
        cause.message = f"the learning rate is {pair[0]:.6g} at update {item.update}; it was {pair[1]:.6g}"
    else:
        ratios = [
            (each.values[names[0]].size or 0) / (values.run.weights[names[0]].size or 1) for each in (item, earlier)
        ]
        more = f" and {plural(len(names) - 1, 'more parameter')}" if names[1:] else ""
        cause.message = (
            f"the optimizer moves `{names[0]}`{more} otherwise from the same gradients, from update {item.update} "
            f"(by {ratios[0]:.3g} of the weights' size, was {ratios[1]:.3g})"
        )
    return Parting(cause, ("held", "optimizer", "group", "pace", "scheduler", "loop"), item, is_exact=is_exact)


_EXPLAIN = {
    "batch": _at_batch,
    "call": _at_call,
    "loss": _at_loss,
    "backward": _at_backward,
    "gradients": _at_gradients,
    "step": _at_step,
}
