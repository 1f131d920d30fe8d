"""Numbers the job's optimizers, and remembers where each was made."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from .. import loop_calls, sources, tensors
from ..hooks import Hook
from ..training import tracker

_HOOK = Hook("optimizer origins", "loop")
_numbers = itertools.count()


@dataclass(eq=False)
class Origin:
    number: int
    kind: str
    line: str

    @property
    def name(self) -> str:
        if len(origins) < 2:
            return "the optimizer"
        return f"the {self.kind} optimizer" + (f" from {self.line}" if self.line else "")


origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def origin_of(optimizer: Any) -> Origin:
    """One that was copied or unpickled is first seen at its step, and takes that line."""
    origin = origins.get(optimizer)
    if origin is None:
        origin = origins[optimizer] = Origin(next(_numbers), type(optimizer).__name__, sources.user_line())
    return origin


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def names_by_id() -> dict[int, str]:
    """A master weight has the name of its parameter."""
    model = tracker.model
    names = {id(each): name for name, each in model.named.items()} if model else {}
    behind = model.masters.stand_for if model and model.masters else {}
    return names | {key: names[id(each[-1])] for key, each in behind.items() if id(each[-1]) in names}


def spread(items: list[Any], count: int) -> list[Any]:
    """Picks at most `count` of the items at even distances, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def some_values(tensor: Any) -> Any:
    """A few hundred of this rank's values, and the same ones each time."""
    return tensors.sample(tensor, 256)


def is_flat(parameter: Any) -> bool:
    """True under FSDP 1, which frees a parameter's storage and moves its gradient aside between passes."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def attach() -> None:
    loop_calls.NEW_OPTIMIZER.subscribe(_HOOK, origin_of)
