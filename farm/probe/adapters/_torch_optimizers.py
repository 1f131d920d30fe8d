"""Recognises the optimizer steps that are no updates."""

from __future__ import annotations

from typing import Any

from .. import tensors
from ..parameters import groups_of

_MAX_LOOKS = 16


def is_container(optimizer: Any) -> bool:
    """torchtitan's only steps the optimizers that it holds. Those have the learning rates and the schedulers."""
    return "optimizers" in vars(optimizer) and not any("lr" in group for group in optimizer.param_groups)


class DummySteps:
    """A step on gradients of zero makes an optimizer's state, so that a checkpoint can be loaded into it.

    torch.distributed.checkpoint and torchtitan take it at a learning rate of 0, and do so at every save if the
    optimizer keeps no state. Megatron takes it at the usual rate, before it has trained.
    """

    def __init__(self) -> None:
        self._looks = 0

    def is_one(self, optimizer: Any, has_trained: bool) -> bool:
        """Call this only for a step that no backward pass has made gradients for. It may wait for the device."""
        if self._looks >= _MAX_LOOKS:
            return False
        groups = groups_of(optimizer)
        has_rate = any(group.lr for group in groups)
        if has_rate and has_trained:
            return False
        gradients = [each.grad for group in groups for each in group.parameters if each.grad is not None]
        is_dummy = bool(gradients) and not any(float(tensors.max_abs(each)) for each in gradients)
        self._looks += has_rate or not is_dummy
        return is_dummy
