"""Tells whether parameters change although no optimizer that the probe knows has stepped.

A script may update them by hand, or with an optimizer that is not torch.optim's.
"""

from __future__ import annotations

from typing import Any

import torch

from . import tensors
from .hooks import Hook

HOOK = Hook("manual updates", "backwards")
_SAMPLE, _MAX_NODES = 16, 20_000


class ManualUpdates:
    def __init__(self) -> None:
        # The tensors are kept alive, because the script may have let go of its model by the time that it exits.
        self._sample: list[tuple[Any, Any]] = []
        self._replaced = False
        self.reached: set[int] = set()
        """The ids of all the tensors that the sampled passes gave gradients to."""
        self.unmoved: list[list[int]] = []
        """The shapes of the sampled parameters that had not changed at the latest look."""

    def take_sample(self, roots: Any) -> None:
        """Remembers the checksums of some of the tensors that this backward pass gives gradients to."""
        leaves = [each for each in leaves_of(roots) if _is_readable(each)]
        self.reached.update(map(id, leaves))
        parameters = [each for each in leaves if isinstance(each, torch.nn.Parameter)]
        # An update such as `w = w - lr * w.grad` makes new tensors, and leaves the old ones as they were.
        earlier = {id(each) for each, _ in self._sample}
        self._replaced = bool(earlier and leaves) and not parameters and earlier.isdisjoint(map(id, leaves))
        leaves = parameters or leaves
        self._sample = [(each, tensors.checksum(each)) for each in leaves[:: len(leaves) // _SAMPLE + 1]]

    def forget(self) -> None:
        if self._sample:
            self._sample, self._replaced, self.reached = [], False, set()

    def seen(self, has_optimizer: bool) -> bool:
        """Waits for the device."""
        same = {each: int(tensors.checksum(each)) == int(then) for each, then in self._sample if _is_readable(each)}
        self.unmoved = [list(each.shape) for each in same if same[each] and isinstance(each, torch.nn.Parameter)]
        moved = sum(not each for each in same.values())
        # A forward pass may change a few parameters, as an embedding's `max_norm` does. That must not excuse an
        # optimizer that never steps.
        return moved > len(self._sample) / 2 if has_optimizer else bool(moved) or self._replaced


def leaves_of(roots: Any) -> list[Any]:
    roots = roots if isinstance(roots, (list, tuple)) else [roots]
    waiting, leaves = [getattr(root, "grad_fn", None) for root in roots], []
    seen: set[Any] = set()
    while waiting and len(seen) < _MAX_NODES:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves


def _is_readable(tensor: Any) -> bool:
    """FSDP and ZeRO free or swap a parameter's storage between passes."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type not in ("cpu", "cuda"):
        return False
    is_sharded = hasattr(tensor, "_is_flat_param") or hasattr(tensor, "ds_id")
    return not is_sharded and tensor.layout is torch.strided and tensor.untyped_storage().size() > 0
