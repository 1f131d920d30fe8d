"""What the `weights` check says of parameters that stop training, and of updates that rounding undoes."""

from typing import NamedTuple

from farm.events.loop import RoundedAway
from farm.util.text import plural, show_names


class Stop(NamedTuple):
    code: str
    part: str
    what: str
    advice: str


STOPS = {
    "frozen": Stop(
        "stopped-training", "model", "trained at first, and {have} been frozen since step {since}",
        "set requires_grad back to True after whatever turns it off",
    ),
    "no-gradient": Stop(
        "stopped-training", "backward", "trained at first, and {have} had no gradient since step {since}",
        "look for a detach(), a no_grad(), a cached output or a copy of the model that is used from then on",
    ),
    "dropped": Stop(
        "stopped-training", "optimizer",
        "trained at first, and {have} been left out of the optimizer since step {since}",
        "give the optimizer all the trainable parameters, or freeze the others",
    ),
    "replaced": Stop(
        "not-in-optimizer", "optimizer", "{have} been replaced in the model by step {since}, but not in the optimizer",
        "copy new values in place, or make the optimizer again",
    ),
    "added": Stop(
        "not-in-optimizer", "optimizer", "{have} been added to the model by step {since}, but no optimizer holds them",
        "add them with add_param_group(), or make the optimizer again",
    ),
    "unheld": Stop(
        "not-in-optimizer", "optimizer", "{have} been unfrozen by step {since}, but no optimizer holds them",
        "add them with add_param_group(), or make the optimizer again",
    ),
    "unregistered": Stop(
        "not-in-optimizer", "model", "in a plain list or dict of the model {have} gradients, but no optimizer",
        "use nn.ModuleList, nn.ModuleDict or nn.ParameterList, whose contents are trained and saved",
    ),
    "zero-lr": Stop(
        "zero-lr", "optimizer", "{have} had a learning rate of 0 since step {since}, while other groups train",
        "give their parameter group a rate above 0, or freeze them",
    ),
}  # fmt: skip


def describe_stop(stop: Stop, names: list[str], since: int) -> str:
    what = stop.what.format(have="has" if len(names) == 1 else "have", since=since)
    return f"{plural(len(names), 'parameter')} {what}: {show_names(names)}; {stop.advice}"


def describe_rounding(event: RoundedAway, names: list[str]) -> str:
    if event.is_average:
        return (
            f"{event.dtype} rounds away the updates of the moving average in {names[0]}: {event.share:.0%} of its "
            f"values that lag behind the model stayed the same through {event.updates} updates; keep it in float32"
        )
    return (
        f"{event.dtype} rounds away the updates of {show_names(names)} at a learning rate of {event.lr:.3g}: nine in "
        f"ten of their values or more stayed the same through {event.updates} updates, as did {event.share:.0%} of all "
        "that were sampled; keep the weights in float32 and use autocast, or an optimizer with master weights"
    )
