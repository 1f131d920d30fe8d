"""Follows the data flow to the first value that differs although all that went into it is the same."""

import math
from itertools import takewhile

from farm.judging.causes.partings.forward import at_call
from farm.judging.causes.partings.inputs import at_batch, at_input, in_weights
from farm.judging.causes.partings.loss import at_backward, at_loss
from farm.judging.causes.partings.parting import Parting, differing
from farm.judging.causes.partings.update import at_gradients, at_step
from farm.judging.causes.run import Item, Update
from farm.judging.causes.values import Values
from farm.model.causes import Cause

_EXPLAIN = {
    "batch": at_batch,
    "call": at_call,
    "loss": at_loss,
    "backward": at_backward,
    "gradients": at_gradients,
    "step": at_step,
}
# A gap that grows by this factor from one value to the next did not grow out of rounding.
_JUMP, _ROUNDING = 50, 1e-7


def find_parting(values: Values) -> Parting | None:
    for update in values.run.updates[: len(values.trusted[0].updates)]:
        results = update.of_kind("backward", "gradients", "step")
        states = {each.state for item in results for each in values.of(item).values()}
        # What differs on the way to the same loss and gradients has had no effect.
        if states and states <= {"identical", "noise"}:
            continue
        if update is values.run.updates[0] and (found := in_weights(values)):
            return found
        for item in update.items.values():
            if _entry_differs(values, item):
                return at_input(values, update, item.outermost)
            if values.overall(item).differs:
                item = _last_jump(values, update, item)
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
            return at_batch(values, update, item).cause
        if item.kind == "call" and not item.parent:
            return at_input(values, update, item).cause if differing(values.inputs(item)) else None
    return None


def _last_jump(values: Values, update: Update, item: Item) -> Item:
    """A small change may pass for noise where it is made, and grow from there until it shows at `item`."""
    found = values.overall(item)
    if not found.is_exact or math.isinf(found.distance):
        return item
    start, widest = item, 0.0
    for each in takewhile(lambda each: each is not item, update.of_kind("call", item.kind)):
        if each.kind == "call" and values.overall(each).state == "noise":
            distance = max(values.overall(each).distance, _ROUNDING)
            start, widest = each if distance > _JUMP * widest else start, max(widest, distance)
    return item if found.distance > _JUMP * widest else start


def _entry_differs(values: Values, item: Item) -> bool:
    """With random data, a model's input may have changed in size although none of its outputs has."""
    is_random = item.kind == "call" and not values.overall(item).is_exact
    return is_random and bool(differing(values.inputs(item.outermost)))
