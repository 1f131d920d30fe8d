"""Partings between the model's outputs and the backward pass."""

from farm.judging.causes.code_changes import code_change, operator_change
from farm.judging.causes.partings.inputs import at_input
from farm.judging.causes.partings.parting import TARGETS, Parting, differing, followed_by, in_brackets
from farm.judging.causes.run import Item, Update
from farm.judging.causes.values import Values
from farm.model.causes import Cause


def at_loss(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], differing(values.of(item))
    words = []
    for name in names:
        how = item.values[name].describe_against(earlier.values[name])
        now, then = item.fields.get("ignored", 0), earlier.fields.get("ignored", 0)
        if name in TARGETS and abs(now - then) > 0.02:
            how = f"{now:.0%} are ignored, was {then:.0%}"
        words.append(("other targets" if name in TARGETS else f"another {name}") + in_brackets(how))
    calls = list(update.items.values())
    inside = next((each for each in calls[calls.index(item) :] if each.kind in ("call", "backward")), item)
    if inside.kind == "call" and not inside.parent and differing(values.inputs(inside)):
        return at_input(values, update, inside)
    edit = (
        code_change(values.run.modules[inside.name], values.run, values.trusted[0]) if inside.kind == "call" else None
    )
    ran = operator_change(inside, values.earlier(inside)[0]) if values.earlier(inside) else ""
    said = (
        f"{item.name} gets {' and '.join(words)}, although the model's outputs are the same, from update {item.update}"
    )
    only_targets = set(names) <= set(TARGETS) and not update.of_kind("batch")
    cause = Cause(part="data" if only_targets else "loss", where=f"{item.name}: {', '.join(names)}", step=item.update)
    cause.message = said + followed_by(ran, edit.words if edit else "")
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


def at_backward(values: Values, update: Update, item: Item) -> Parting:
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
    cause.message = f"{said}{same}, from update {item.update}{followed_by(operator_change(item, earlier))}"
    cause.source, cause.last_line = _script_of(update, item)
    accumulates = len(update.of_kind("backward")) != len(values.trusted[0].updates[item.update - 1].of_kind("backward"))
    kinds = (*["loop"] * accumulates, "losses", "loss", "function", "ranks")
    return Parting(cause, kinds, item, {"the script"}, values.overall(item).is_exact)
