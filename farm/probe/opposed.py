"""Notices two optimizers that work against each other, as a GAN's do."""

from __future__ import annotations

from typing import Any

from . import tensors, transfers
from .hooks import Hook, send
from .parameters import Group

HOOK = Hook("opposed optimizers")
# A critic may take 100 steps before its generator takes one.
_MAX_STEPS, _MAX_TURNS = 256, 6


class OpposedWatch:
    """A generator's loss runs through the discriminator, whose gradients then change unless it is frozen meanwhile.

    Optimizers that share one backward pass, or that train unrelated models, do neither.
    """

    def __init__(self) -> None:
        self._steps = self._turns = 0
        self._found = False
        self._previous: tuple[Any, Any] | None = None
        """A parameter of the optimizer that stepped last, and the checksum of its gradient then."""

    def after_step(self, groups: list[Group], optimizers: int, backwards: int) -> None:
        self._steps += 1
        previous, self._previous = self._previous, None
        if optimizers < 2 or not backwards or self._steps > _MAX_STEPS or self._turns >= _MAX_TURNS:
            return
        own = [each for group in groups for each in group.parameters]
        if previous is not None and not any(each is previous[0] for each in own):
            self._turns += 1
            other, checksum = previous
            is_frozen, now = not other.requires_grad, 0 if other.grad is None else tensors.checksum(other.grad)
            transfers.read_later(HOOK, [is_frozen, now, checksum], self._judge)
        sample = next((each for each in own if each.grad is not None and each.dim() > 1), None)
        self._previous = None if sample is None else (sample, tensors.checksum(sample.grad))

    def _judge(self, numbers: list[float]) -> None:
        is_frozen, now, then = numbers
        if (is_frozen or now not in (0, then)) and not self._found:
            self._turns, self._found = _MAX_TURNS, True
            send("OpposedOptimizers")
