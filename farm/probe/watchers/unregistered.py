"""Finds layers that a model keeps in a plain list or dict, where `parameters()`, and so the optimizer, misses them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from .. import loop_calls
from ..holders import MODULE_FIELDS, is_a
from ..hooks import Hook, send
from ..training import Update, tracker

_HOOK = Hook("unregistered layers", "midway")
# By then every optimizer exists.
_UPDATE, _MAX_ITEMS, _MAX_DEPTH = 2, 256, 2


def _parameters_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if is_a(value, torch.nn.Parameter):
        yield name, value
    elif is_a(value, torch.nn.Module):
        # A teacher is hidden in a list on purpose, and is in eval mode.
        yield from torch.nn.Module.named_parameters(value, name) if value.training else ()
    elif type(value) in (list, tuple, dict) and depth < _MAX_DEPTH:
        for key, each in islice(value.items() if type(value) is dict else enumerate(value), _MAX_ITEMS):
            yield from _parameters_in(f"{name}.{key}", each, depth + 1) if type(key) in (int, str) else ()


def _held_in_containers(root: Any) -> Iterator[tuple[str, Any]]:
    for prefix, module in root.named_modules():
        for name, value in vars(module).items():
            if name not in MODULE_FIELDS and type(value) in (list, tuple, dict):
                yield from _parameters_in(f"{prefix}.{name}".removeprefix(".").removeprefix("module."), value)


def _before_step(update: Update) -> None:
    if not update.leads or tracker.updates + 1 < _UPDATE:
        return
    loop_calls.STEP.unsubscribe(_before_step)
    model = tracker.model
    if model is None or model.sharded or model.managed:
        return
    known = update.held | set(map(id, model.named.values()))
    found = (pair for each in model.roots if (root := each()) is not None for pair in _held_in_containers(root))
    if names := [name for name, each in found if id(each) not in known and each.grad is not None]:
        send("StoppedTraining", update=tracker.updates + 1, since=1, reason="unregistered", names=names)


def attach() -> None:
    loop_calls.STEP.subscribe(_HOOK, _before_step)
