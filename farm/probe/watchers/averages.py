"""Follows a half-precision moving average of the weights through a few updates, to see whether it can move at all."""

from __future__ import annotations

from typing import Any

import torch

from .. import loop_calls, sources, transfers
from ..hooks import Hook, send
from ..training import Update, tracker
from ._optimizers import is_flat, some_values, spread

_HOOK = Hook("rounded averages", "midway")
_FIRST, _LAST, _PARAMETERS = 2, 7, 16
_STUCK_SHARE, _FEWEST_VALUES = 0.9, 16


class _Average:
    def __init__(self, name: str, pairs: list[tuple[Any, Any]]) -> None:
        self._name, self._pairs = name, spread(pairs, _PARAMETERS)
        self._first = [some_values(kept).clone() for kept, _ in self._pairs]
        self._version = self._pairs[0][0]._version

    def report(self, lr: float) -> None:
        counts = []
        for (kept, trained), first in zip(self._pairs, self._first):
            now = some_values(kept)
            # A plain copy in half precision is never behind, however little it moves.
            behind = now != some_values(trained).to(now)
            counts += [behind.sum(), (behind & (now == first)).sum(), (now != first).sum()]
        was_written, dtype = self._pairs[0][0]._version > self._version, self._first[0].dtype
        fields = {"update": tracker.updates, "updates": _LAST - _FIRST, "lr": lr, "names": [self._name]}

        def deliver(numbers: list[float]) -> None:
            behind, stayed, moved = (sum(numbers[index::3]) for index in range(3))
            # A frozen reference model is behind too, but nothing writes to it.
            if (was_written or moved) and behind >= _FEWEST_VALUES and stayed >= _STUCK_SHARE * behind:
                name = str(dtype).removeprefix("torch.")
                send("RoundedAway", dtype=name, share=stayed / behind, is_average=True, **fields)

        transfers.read_later(_HOOK, counts, deliver)


def _tensors_in(value: Any, depth: int = 1) -> list[list[Any]]:
    """An average may be a module, a list or a dict, or an object that holds one of these."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [list(torch.nn.Module.parameters(value))] if "_parameters" in vars(value) else []
    if kind in (list, dict):
        items = list(value.values() if kind is dict else value) if len(value) < 10_000 else []
        return [items] if items and all(issubclass(type(each), torch.Tensor) for each in items) else []
    if depth and any(word in kind.__name__.lower() for word in ("ema", "average")):
        return [found for each in getattr(value, "__dict__", {}).values() for found in _tensors_in(each, depth - 1)]
    return []


def _find_averages() -> list[_Average]:
    model = tracker.model
    if model is None or model.sharded or model.managed:
        return []
    own, found = set(map(id, model.named.values())), {}
    for name, value in sources.user_variables().items():
        for kept in _tensors_in(value):
            if not kept or any(id(each) in own or not each.is_leaf or each.grad is not None for each in kept):
                continue
            for trained in (list(model.named.values()), list(model.trainable.values())):
                if [each.shape for each in kept] == [each.shape for each in trained]:
                    pairs = [pair for pair in zip(kept, trained) if _is_half(pair[0]) and pair[1].requires_grad]
                    found.update({id(kept[0]): _Average(name, pairs)} if pairs else {})
    return list(found.values())


def _is_half(tensor: Any) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16) and not (tensor.is_meta or is_flat(tensor))


def attach() -> None:
    averages: list[_Average] = []

    def after_step(update: Update) -> None:
        if update.leads and tracker.updates == _FIRST:
            averages.extend(_find_averages())
        elif tracker.updates >= _LAST:
            loop_calls.STEP_DONE.unsubscribe(after_step)
            while averages:
                averages.pop().report(update.lr)

    loop_calls.STEP_DONE.subscribe(_HOOK, after_step)
