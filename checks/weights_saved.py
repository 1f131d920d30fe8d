"""Finds the weights that do not train from a stage's checkpoints, where the probe cannot see the updates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import PurePath
from typing import Any

from farm.checks.base import matches
from farm.checks.saved_state import SavedState
from farm.events.artifacts import ArraySummary, Snapshot
from farm.events.probe import Optimized
from farm.util.text import plural, show_names

# The state that optax keeps for each parameter. What follows it in a name is the parameter's own name.
_SLOT = re.compile(r"(?:^|\.)(mu|nu|trace|momentum|v|v_row|sum_of_squares|e_g|acc_grads)\.(.+)")
_STATISTIC = re.compile(r"batch_stats|(^|\.)(cache\.|(moving_|running_)?(mean|var|variance)$)")
_PARAMETER = re.compile(r"(^|\.)params\.|(^|[._])(kernel|weights?|bias|scale|embeddings?|gamma|beta|[wWb]\d*)$")
_EXPERT = re.compile(r"expert", re.IGNORECASE)
_MIN_UPDATES = 3
# Gradient accumulation may leave all weights as they are for this many steps.
_MIN_STEPS_FOR_ALL = 64


@dataclass
class Movement:
    """What the checkpoints show. Its lists hold names of arrays."""

    unjudged: str = ""
    """Why no two checkpoints could be compared, if they could not."""
    between: str = ""
    trainable: dict[str, ArraySummary] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    """Weights that no optimizer is meant to train."""
    no_gradient: list[str] = field(default_factory=list)
    unmoved: list[str] = field(default_factory=list)
    decayed: set[str] = field(default_factory=set)
    """Those that changed, but only as weight decay changes them."""
    doubtful: list[str] = field(default_factory=list)
    """Weights that did not move, where nothing shows whether they should."""
    model: dict[str, Any] | None = None
    """What later runs must train too, as in `Parameters`."""

    @property
    def note(self) -> str:
        said = f"not judged: {self.unjudged}" if self.unjudged else f"judged {self.between}"
        return said + (f"; frozen or constant: {show_names(self.frozen)}" if self.frozen else "")

    def faults(self) -> Iterator[tuple[str, list[str], str, bool]]:
        """Each fault's code, names and words, and whether it is certain."""
        idle = sorted({*self.no_gradient, *self.unmoved})
        experts = [name for name in idle if _EXPERT.search(name)]
        if len(experts) == sum(bool(_EXPERT.search(name)) for name in self.trainable):
            # A router picks some experts, so this is not its choice.
            experts = []
        names = [name for name in idle if name not in experts]
        if names:
            what = f"never moved {self.between}" if self.unmoved else "never trained"
            what += ", except by weight decay" * bool(self.unmoved and self.decayed.intersection(names))
            why = "; the optimizer's state shows no gradient for them" * set(names).issubset(self.no_gradient)
            said = f"{plural(len(names), 'trainable array')} {what}: {show_names(names)}{why}; expected each to train"
            yield "never-moved" if self.unmoved else "no-gradient", names, said, True
        if experts:
            yield "idle-experts", experts, f"some experts did not train: {show_names(experts)}", False
        if self.doubtful:
            said = f"{plural(len(self.doubtful), 'array')} never moved {self.between}: {show_names(self.doubtful)}"
            yield "never-moved", self.doubtful, f"{said}; nothing shows whether they should", False


def _plain(name: str) -> str:
    """Scripts differ in whether they keep Flax's `params` level when they save."""
    return ".".join(key for key in name.split(".") if key != "params")


def _tails(name: str) -> Iterator[str]:
    keys = _plain(name).split(".")
    return (".".join(keys[start:]) for start in range(len(keys)))


def _slots(state: SavedState) -> dict[str, list[ArraySummary]]:
    """For each parameter that the optimizer has state for, those parts of it that add up its gradients."""
    slots: dict[str, list[ArraySummary]] = {}
    for name, array in state.optimizer.items():
        if found := _SLOT.search(name):
            slots.setdefault(_plain(found[2]), []).extend([] if found[1] == "acc_grads" else [array])
    return slots


def _only_decayed(first: ArraySummary, last: ArraySummary) -> bool:
    """True if every value shrank by about the same share, as under weight decay with no gradient."""
    sample = first["sample"]
    if len(sample) < 12 or not all(sample) or first["signs"] != last["signs"] or not min(sample) < 0 < max(sample):
        return False
    shrunk = [1 - after / before for before, after in zip(sample, last["sample"], strict=True)]
    return min(shrunk) > 0 and max(shrunk) <= min(1.01 * min(shrunk) + 2e-5, 3 * min(shrunk))


def _choose(snapshots: list[Snapshot]) -> list[Snapshot]:
    """The largest group that holds the same arrays. The final checkpoint may be an export of the weights alone."""
    groups: dict[str, list[Snapshot]] = {}
    for each in reversed(snapshots):
        groups.setdefault(repr(sorted((name, x["shape"]) for name, x in each.arrays.items())), []).insert(0, each)
    return max(groups.values(), key=len)


def _updates_between(first: Snapshot, last: Snapshot, last_step: int | None) -> float | None:
    then, now = SavedState(first), SavedState(last)
    if counted := max((count - then.counters.get(name, 0) for name, count in now.counters.items()), default=0):
        return abs(counted)
    if now.step is not None and then.step is not None and now.step != then.step:
        return now.step - then.step
    if first.number is None or last.number is None:
        return None
    # The numbers may count epochs.
    return (last.number - first.number) * max((last_step or 0) / (last.number + 1), 1)


def find_movement(events: list[Optimized | Snapshot], last_step: int | None, ignore: list[str]) -> Movement:
    snapshots = [each for each in events if isinstance(each, Snapshot)]
    optimized = [each for each in events if isinstance(each, Optimized)]
    if not snapshots:
        return Movement("the probe cannot see inside jit, and no checkpoints were read; two are needed")
    if not (read := [each for each in snapshots if each.arrays]):
        missing = next((each.missing for each in snapshots if each.missing), "")
        return Movement(f"the job's environment lacks {missing}" if missing else "their arrays could not be read")
    chosen = _choose(read)
    first, last, state = chosen[0], chosen[-1], SavedState(chosen[-1])
    slots = _slots(state)
    known = {*slots, *(_plain(name) for each in optimized for name in each.names)}
    # Only the optimizer can tell a learned number, such as a temperature, from a saved loss.
    learned = {name: each for name, each in state.numbers.items() if not known.isdisjoint(_tails(name))}
    weights = {name: each for name, each in (state.weights | learned).items() if not _STATISTIC.search(name)}
    still = {
        name for name, array in weights.items() if all(x.arrays[name]["digest"] == array["digest"] for x in chosen)
    }
    found = Movement(between=f"between the checkpoints {PurePath(first.path).name} and {PurePath(last.path).name}")
    updates, is_same = _updates_between(first, last, last_step), first.arrays == last.arrays
    # Under `optax.MultiSteps`, only this counts the updates.
    begun = SavedState(first).counters
    may_accumulate = any(
        name.endswith("gradient_step") and count - begun[name] < _MIN_UPDATES for name, count in state.counters.items()
    )
    if len(chosen) == 1:
        found.unjudged = "the stage left only one checkpoint, and two are needed"
    elif updates is None and is_same:
        found.unjudged = "its checkpoints are of the same step"
    elif updates is not None and updates < (_MIN_STEPS_FOR_ALL if may_accumulate else _MIN_UPDATES) and still:
        found.unjudged = "its checkpoints are too few updates apart"
    if found.unjudged:
        still = set()
    else:
        found.decayed = {name for name, array in weights.items() if _only_decayed(first.arrays[name], array)}
        still |= found.decayed
    held = _find_trainable(found, weights, state, known, optimized, last.frozen)
    _drop_unnamed_copies(found, held, still)
    if not found.trainable:
        found.unjudged = "no array in its checkpoints is known to be trainable"
    if max(state.counters.values(), default=state.step or last.number or 0) >= _MIN_UPDATES:
        sums = {name: slots[held[name]] for name in found.trainable if slots.get(held.get(name, ""))}
        idle = [name for name, arrays in sums.items() if not any(each["norm"] for each in arrays)]
        found.no_gradient = idle if len(idle) < len(sums) else []
    # A lone bias drops out of a difference of scores, as in a reward model.
    lone = {name for name, each in weights.items() if prod(each["shape"]) == 1 and name.endswith("bias")}
    excused = lone | {name for name in weights if matches(name, ignore)}
    found.no_gradient = [name for name in found.no_gradient if name not in excused]
    still -= excused
    found.unmoved = [name for name in found.trainable if name in still]
    if last.format == "keras" and last.frozen is None:
        found.unmoved, found.doubtful = [], found.unmoved
    elif not held and last.format != "keras":
        found.doubtful = [name for name in found.frozen if name in still]
    if last.format != "keras":
        size = sum(prod(each["shape"]) for each in found.trainable.values())
        dtypes = {"parameters": sorted({each["dtype"] for each in found.trainable.values()})}
        found.model = {"trainable": size, "frozen": found.frozen, "dtypes": dtypes} if held else None
    return found


def _find_trainable(
    found: Movement,
    weights: dict[str, ArraySummary],
    state: SavedState,
    known: set[str],
    optimized: list[Optimized],
    frozen_layers: list[str] | None,
) -> dict[str, str]:
    """Fills in what should train. Returns the optimizer's name for each weight that it is known to hold or to mask."""
    masked = {_plain(name) for each in optimized if each.frozen for name in each.names}
    held = {name: tail for name in weights if (tail := next((x for x in _tails(name) if x in known), None))}
    # If only a mask is known, the rest may still be in an optimizer of the script's own.
    knows_optimizer, copies = any(tail not in masked for tail in held.values()), set(state.copies)
    for name, array in weights.items():
        trains = name in held if knows_optimizer else bool(_PARAMETER.search(name))
        if name in copies:
            continue
        if trains and held.get(name) not in masked and set(frozen_layers or ()).isdisjoint(name.split(".")[:-1]):
            found.trainable[name] = array
        else:
            found.frozen.append(name)
    return held


def _drop_unnamed_copies(found: Movement, held: dict[str, str], still: set[str]) -> None:
    """A whole tree that stands still, while its twin trains, is a reference model or a target network."""
    trees: dict[str, dict[tuple[str, str], str]] = {}
    for name, array in found.trainable.items():
        tail = held.get(name, name.partition(".")[2])
        trees.setdefault(_plain(name).removesuffix(tail), {})[tail, repr(array["shape"])] = name
    moving = [tree.keys() for tree in trees.values() if not still.issuperset(tree.values())]
    for tree in trees.values():
        is_a_model = len({tail.rpartition(".")[0] for tail, _ in tree}) > 1
        if still.issuperset(tree.values()) and is_a_model and tree.keys() in moving:
            found.frozen += tree.values()
            found.trainable = {name: each for name, each in found.trainable.items() if name not in tree.values()}
