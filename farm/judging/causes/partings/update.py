"""Partings in the gradients and in the optimizer's step."""

from collections.abc import Iterable
from statistics import median

from farm.judging.causes.change_words import show
from farm.judging.causes.code_changes import code_change
from farm.judging.causes.partings.parting import Parting, differing, in_brackets
from farm.judging.causes.run import Item, Update
from farm.judging.causes.values import Values
from farm.model.causes import Cause
from farm.util.text import plural, show_names


def _common_factor(item: Item, earlier: Item, names: Iterable[str]) -> float | None:
    factors = [
        item.values[name].scale_against(earlier.values[name])
        for name in names
        if name in item.values and name in earlier.values
    ]
    known = [each for each in factors if each]
    return median(known) if len(known) > 0.7 * len(factors) and max(known) - min(known) < 0.01 * abs(known[0]) else None


def at_gradients(values: Values, update: Update, item: Item) -> Parting:
    run, then, earlier = values.run, values.trusted[0], values.earlier(item)[0]
    names, is_exact = differing(values.of(item)), values.overall(item).is_exact
    calls = {each.name: each for each in reversed(update.of_kind("call"))}
    places = {name: place for place, name in enumerate(reversed(calls))}
    # The backward pass meets the last layer first.
    names.sort(key=lambda name: -places.get(run.owners[name].name, -1) if name in run.owners else 0)
    lost = [name for name in names if name not in item.values]
    cause = Cause(part="backward", where="gradients", step=item.update, source=update.of_kind("backward")[-1].line)
    if lost:
        cause.where, said = lost[0], f"no gradient reaches {show_names(f'`{name}`' for name in lost)}"
    elif names == [""]:
        said = f"the gradients' norm is {show(item.fields['norm'])}, and was {show(earlier.fields['norm'])}"
    elif factor := _common_factor(item, earlier, names):
        which = "every gradient" if len(names) > 0.8 * len(item.values) else f"the gradient of {show_names(names)}"
        said = f"{which} is {factor:.4g} times what it was"
    elif len(names) > 0.9 * len(item.values):
        said = "all gradients differ"
    else:
        more = f" and {len(names) - 1} before it" if names[1:] else ""
        how = item.values[names[0]].describe_against(earlier.values[names[0]]) if names[0] in earlier.values else "new"
        cause.where, said = names[0], f"the gradient of `{names[0]}`{more} differs{in_brackets(how)}"
    cause.message = f"{said}{', although the loss is the same' * is_exact}, from update {item.update}"
    for call in reversed(update.of_kind("call")):
        if (edit := code_change(module := run.modules[call.name], run, then)).is_edited:
            cause.where, cause.source, cause.last_line = module.label, edit.source, edit.last_line
            cause.message += f"; in `{module.label}`, {edit.words}" + " (is something detached?)" * bool(lost)
            break
    return Parting(
        cause, ("trainable", "shape", "loop", "loss scale", "wrapper", "ranks"), item, set(run.modules), is_exact
    )


def at_step(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], differing(values.of(item))
    cause = Cause(
        part="optimizer", where=item.fields["class"], step=item.update, source=item.fields["built"] or item.line
    )
    is_exact = values.overall(item).is_exact
    if "" in names:
        norms = f"is {show(item.fields['norm'])}, and was {show(earlier.fields['norm'])}"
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
