"""Partings in a module's forward pass."""

from farm.judging.causes.code_changes import call_change, code_change, operator_change
from farm.judging.causes.partings.inputs import at_input
from farm.judging.causes.partings.parting import Parting, differing, followed_by, in_brackets
from farm.judging.causes.run import Item, Module, Update
from farm.judging.causes.values import Values
from farm.model.causes import Cause
from farm.util.text import show_names


def at_call(values: Values, update: Update, item: Item) -> Parting:
    blamed, receiver = item, None
    # A module whose input differs only passes the difference on.
    while differing(values.inputs(blamed)):
        if blamed.parent is None or not values.earlier(blamed.parent):
            return at_input(values, update, blamed)
        blamed, receiver = blamed.parent, blamed
    run, then, found = values.run, values.trusted[0], values.overall(item)
    module, earlier = run.modules[blamed.name], values.earlier(blamed)[0]
    called = f"`{module.label}`" + (f" ({module.type})" if module.name else "")
    if receiver:
        name = differing(values.inputs(receiver))[0]
        now, was = receiver.inputs[name], values.earlier(receiver)[0].inputs[name]
        said = f"{called} gives `{run.modules[receiver.name].label}` another `{name}`"
    else:
        name = max(values.of(item), key=lambda each: values.of(item)[each].distance)
        now, was = item.values[name], earlier.values[name]
        said = f"{called} gives another output"
    said += in_brackets(now.describe_against(was))
    is_cast = now.dtype != was.dtype and "float" in now.dtype and "float" in was.dtype
    same = " from the same input and weights" if found.is_exact else ""
    edit, buffers = code_change(module, run, then), _changed_buffers(module, then.modules[module.name])
    ran = call_change(blamed, earlier, run, then) or operator_change(blamed, earlier)
    random = _draws_other_numbers(values, blamed) and not (edit.is_edited or ran)
    if buffers and not edit.is_edited:
        edit = code_change(module, run, then, "__init__")
    said += f"{same}, from update {item.update}"
    said += followed_by(buffers, ran, edit.words, "the random generator was in another state" * random)
    said += followed_by("look for an autocast around it" * (is_cast and not (edit.is_edited or ran)))
    losses = [each for each in update.of_kind("loss") if values.earlier(each)]
    is_loss = module.is_loss or (not receiver and item.values[name].count == 1 and bool(losses))
    part = "precision" if is_cast else "loss" if is_loss else "model" if buffers else "forward"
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
    return Parting(cause, kinds, item, {module.name, *parts}, found.is_exact)


def _changed_buffers(module: Module, earlier: Module) -> str:
    both = [(name, each, earlier.buffers[name]) for name, each in module.buffers.items() if name in earlier.buffers]
    names = [f"`{name}`" for name, now, then in both if now.distance(then) > 1e-6]
    return f"its buffer {show_names(names)} differs" if names else ""


def _draws_other_numbers(values: Values, item: Item) -> bool:
    outer = item.outermost
    drops = "Drop" in values.run.modules[item.name].type or "dropout" in str(item.fields.get("functions"))
    return drops and any(outer.fields.get("random") != each.fields.get("random") for each in values.earlier(outer)[:1])
