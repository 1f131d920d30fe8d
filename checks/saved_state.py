"""Sorts the arrays of a JAX or Keras checkpoint into weights, the optimizer's state, and the rest."""

import re
from collections.abc import Iterable
from math import prod, sqrt

from farm.events.artifacts import ArraySummary, Snapshot

_OPTIMIZER = re.compile(r"(^|[._])(opt|optim|optimi[sz]er)(_?states?|_weights|_[a-z]|s)?\.(?!(model|target)\.)")
_COUNTER = re.compile(r"(^|\.)(count|step|gradient_step|iterations?)$")
_STEP = re.compile(r"(^|\.)(global_)?step$")
AVERAGE = re.compile(r"(^|[._])(ema|swa|shadow|avg|averaged?|polyak)[._]")
# A layer may well be called `init_conv` or `target_embedding`, so the whole of a key must say that it is a copy.
_COPY_WORDS = "(ema|swa|shadow|avg|averaged?|polyak|target|teacher|ref|reference|best|old|init|initial)"
_COPY = re.compile(
    rf"(^|\.)(ema|swa|teacher|{_COPY_WORDS}_(params|model|net|network|weights)|(params|model)_{_COPY_WORDS})\."
)


class SavedState:
    def __init__(self, snapshot: Snapshot) -> None:
        arrays = snapshot.arrays
        # Adam's state is known by its layout too, as when the script saves a tuple.
        adams = {name.removesuffix("count") for name in arrays if name.endswith(".count")}
        adams = {each for each in adams if any(name.startswith(f"{each}nu.") for name in arrays)}
        self.optimizer = {
            name: each
            for name, each in arrays.items()
            if _OPTIMIZER.search(name.partition("params.")[0]) or name.startswith(tuple(adams))
        }
        floats = {
            name: each for name, each in arrays.items() if name not in self.optimizer and "float" in each["dtype"]
        }
        self.weights = {name: each for name, each in floats.items() if each["shape"] or "params." in name}
        """What the model holds, whether it trains or not. Random keys and counters are integers."""
        self.numbers = {name: each for name, each in floats.items() if name not in self.weights}
        """Single numbers, which may be parameters, metrics or settings."""
        self.copies = [name for name in self.weights if _COPY.search(name)]
        """The weights in a tree whose name says that it copies the model, such as `ema_params`."""
        counters = {
            name: int(each["sample"][0])
            for name, each in arrays.items()
            if not each["shape"] and "int" in each["dtype"] and _COUNTER.search(name)
        }
        self.counters = {name: count for name, count in counters.items() if name in self.optimizer}
        """The optimizer's counts of its updates."""
        self.step = max((count for name, count in counters.items() if _STEP.search(name)), default=None)
        """The step that the checkpoint itself records."""


def distance(pairs: Iterable[tuple[ArraySummary, ArraySummary]]) -> float:
    """About how far arrays are from their counterparts, as a share of the size of all the counterparts."""
    apart = size = 0.0
    for now, then in pairs:
        gaps = [(a - b) ** 2 for a, b in zip(now["sample"], then["sample"], strict=False)]
        apart += max(prod(then["shape"]) * sum(gaps) / max(len(gaps), 1), (now["norm"] - then["norm"]) ** 2)
        size += then["norm"] ** 2
    return sqrt(apart / (size or 1))
