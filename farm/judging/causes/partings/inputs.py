"""Partings in what training begins with: the initial weights, a batch, or what the script gives a model."""

from farm.judging.causes.code_changes import code_change, loader_change
from farm.judging.causes.partings.parting import TARGETS, Parting, differing, followed_by, in_brackets
from farm.judging.causes.run import Item, Update
from farm.judging.causes.summary import Summary, is_shifted
from farm.judging.causes.values import Values
from farm.model.causes import Cause
from farm.util.text import plural, show_names


def in_weights(values: Values) -> Parting | None:
    run, then = values.run, values.trusted[0]
    judged = values.weights()
    if not (names := differing(judged)):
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
        said += in_brackets(run.weights[first].describe_against(then.weights[first]))
    else:
        said += ", though not in size: the seed, the order of random draws or the initialisation has changed"
    cause = Cause(part="model", where=first, step=1, message=said + followed_by(edit.words))
    cause.source, cause.last_line = edit.source, edit.last_line
    modules = set(run.modules) | set(then.modules)
    kinds = ("dtype", "config", "type", "module", "shape")
    return Parting(cause, kinds, None, modules, judged[first].is_exact, not shifted)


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


def at_batch(values: Values, update: Update, item: Item) -> Parting:
    earlier, names = values.earlier(item)[0], differing(values.of(item))
    hows = {name: _how_samples_differ(item, earlier, name, item.values[name], earlier.values[name]) for name in names}
    fields = " and ".join(_field(name, item) + in_brackets(how) for name, how in hows.items())
    same = [_field(name, item) for name, each in values.of(item).items() if each.state == "identical"]
    rest = f", while {show_names(same)} {'are' if same[1:] else 'is'} the same" if same else ""
    if len(names) > 1 and not same and not any(hows.values()):
        rest = ": it holds other samples, as after a change of order, shuffling or seed"
    said = f"the loader's batch differs in {fields}{rest}, from update {item.update}"
    cause = Cause(part="data", where=f"batch: {', '.join(names)}".removesuffix(": "), step=item.update)
    edit = loader_change(values.run, values.trusted[0])
    cause.message, cause.source, cause.last_line = said + followed_by(edit.words), edit.source, edit.last_line
    return Parting(cause, ("loader", "ranks"), item, is_exact=values.overall(item).is_exact)


def at_input(values: Values, update: Update, item: Item) -> Parting:
    """The script itself gives a module another input."""
    earlier, name = values.earlier(item)[0], differing(values.inputs(item))[0]
    module, calls = values.run.modules[item.name], update.of_kind("call")
    how = in_brackets(_how_samples_differ(item, earlier, name, item.inputs[name], earlier.inputs[name]))
    follows_a_module = any(not each.parent and each.name != item.name for each in calls[: calls.index(item)])
    is_loss = module.is_loss
    part = "loss" if is_loss and name not in TARGETS else "forward" if follows_a_module and not is_loss else "data"
    batch = " from the same batch" if update.of_kind("batch") and values.inputs(item)[name].is_exact else ""
    said = f"the script gives `{module.label}` another input `{name}`{how}{batch}, from update {item.update}"
    cause = Cause(part=part, where=f"{module.label}: {name}", step=item.update, message=said)
    cause.source, cause.last_line = item.fields.get("caller", (item.line, None))
    kinds = ("loader", "dtype", "autocast", "function")
    return Parting(cause, kinds, item, {"the script"}, values.inputs(item)[name].is_exact)
