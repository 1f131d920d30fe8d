"""Reads gradients for the ledger, also where a script hands them over from its model to master weights.

Backward passes fill the model's `.grad` or `main_grad`, and the optimizer applies a copy. The ledger sees the two as
one gradient: the model's, or the copy from when that is made until the step. A copy with another norm counts as an edit
by hand, as when the script has summed its micro-batches elsewhere.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import holders, tensors
from ..training import tracker
from ._ledger import Readings


def source_of(held: Any) -> Any:
    """The model's parameter behind what an optimizer holds. One of a flat master's stands for them all."""
    masters = tracker.model and tracker.model.masters
    return masters.stand_for.get(id(held), [held])[-1] if masters else held


def gradients_of(sample: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
    """By the id of what the optimizer holds, the gradients that backward passes fill, and the copies of those."""
    if not (tracker.model and tracker.model.masters):
        return {id(each): gradient for each in sample if (gradient := each.grad) is not None}, {}
    filled, copies = {}, {}
    for each in sample:
        made, given = _gradient(source_of(each), "main_grad"), _gradient(each, "decoupled_grad")
        if made is not None:
            filled[id(each)] = made
        if given is not None and (made is None or _memory_of(given) != _memory_of(made)):
            copies[id(each)] = given
    return filled, copies


def _gradient(tensor: Any, side: str) -> Any:
    found = vars(tensor).get(side)
    found = found if torch.is_tensor(found) else tensor.grad
    return found if found is not None and holders.is_readable(found) else None


def _memory_of(tensor: Any) -> int:
    return int(tensors.local(tensor).untyped_storage().data_ptr())


class Handover:
    def __init__(self) -> None:
        self._made: Readings = {}
        self._old_copies: dict[int, float] = {}
        """Their norms at the latest pass or step. A script need not clear a copy that it overwrites."""
        self.done: set[int] = set()
        """The masters that have been given a gradient since then."""

    def merge(self, readings: Readings, copies: dict[int, float], is_in_use: bool) -> Readings:
        """`is_in_use` is true between a backward pass and the step."""
        self._made.update((key, each) for key, each in readings.items() if each[0])
        self.done = {key for key, norm in copies.items() if norm and norm != self._old_copies.get(key)}
        if not is_in_use:
            self._old_copies = copies
            return readings
        for key in self.done:
            norm, tensor = self._made.get(key, (0.0, 0))
            readings[key] = norm if math.isclose(copies[key], norm, rel_tol=1e-4) else copies[key], tensor
        return readings


def norms(gradients: list[Any]) -> list[Any]:
    parts = list(map(tensors.local, gradients))
    for part in parts[:1]:
        tensors.require_supported(part)
    if parts and all(part.dtype is torch.float32 and part.numel() for part in parts):
        found = torch._foreach_norm(parts)
        return torch.stack(found).tolist() if all(part.is_cpu for part in parts) else list(found)
    wide = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
    return [torch.linalg.vector_norm(part, dtype=wide.get(part.dtype)) for part in parts]
