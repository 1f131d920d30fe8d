"""Sends checksums of what data-parallel ranks must hold alike."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from . import holders, sources, tensors, transfers
from .hooks import Hook, send
from .models import Model, world_size

HOOK = Hook("replica checksums", "replicas")
_FIRST_UPDATES, _INTERVAL, _MAX_CHECKSUMS = 4, 10, 256
_AVERAGER = re.compile(r"(ModelAverager|LocalSGD|DiLoCo)(Optimizer)?$", re.IGNORECASE)
_LOCAL_STEPS = re.compile(r"(local|inner)_(sgd_)?steps|(sync|average|avg)_(every|period|interval)|outer_opt\w*", re.I)


def after_update(model: Model, update: int, lr: float | None = None) -> None:
    """Update 0 gives the initial weights, just before the first step."""
    if world_size() == 1 or model.sharded or (update > _FIRST_UPDATES and (update % _INTERVAL or _is_uneven(model))):
        return
    kept = {name: p for name, p in model.trainable.items() if not model.replicated or id(p) in model.replicated}
    fields = {"update": update, "group": model.replica_group, "world": world_size(), "lr": lr}
    if kept:
        signs = _signs_of_local_sgd() if update <= 1 else {}
        send_checksums(HOOK, "Replica", kept, **fields, **signs)
    if model.outside and update <= _FIRST_UPDATES:
        send_checksums(HOOK, "Replica", model.outside, is_unwrapped=True, **fields)
    if not update and not model.replica_group:
        _send_gradients([each.grad for each in kept.values() if holders.is_readable(each.grad)])


def _is_uneven(model: Model) -> bool:
    """Under DDP's `join`, a rank may run out of batches early, and its updates then have other numbers."""
    return any(getattr(holders.fields_of(root()).get("_join_config"), "enable", False) for root in model.roots)


def _send_gradients(gradients: list[Any]) -> None:
    def send_if_sound(numbers: list[float]) -> None:
        # Gradients that overflowed or are all zero look the same in any model.
        if 0 < numbers[1] < math.inf:
            send("FirstGradients", checksum=int(numbers[0]))

    transfers.send_later(HOOK, [sum(map(tensors.checksum, gradients)), tensors.norm(gradients)], send_if_sound)


def _signs_of_local_sgd() -> dict[str, str]:
    variables, signs = sources.user_variables(), {}
    for settings in ("args", "cfg", "config"):
        variables |= holders.fields_of(variables.get(settings))
    for name, value in variables.items():
        if _AVERAGER.search(type(value).__name__) and not holders.is_a(value, torch.nn.Module):
            # Accelerate's may be turned off.
            own = holders.fields_of(value)
            if own.get("enabled") is not False and own.get("period") != 1:
                signs["averager"] = type(value).__name__
        elif _LOCAL_STEPS.fullmatch(str(name)) and (
            (type(value) is int and value > 1) or holders.is_a(value, torch.optim.Optimizer)
        ):
            signs["local_steps"] = name
    return signs


def send_checksums(hook: Hook, event_type: str, named: dict[str, Any], **fields: Any) -> None:
    # In a large model, neighbouring tensors share a checksum, under the first one's name.
    size, values = len(named) // _MAX_CHECKSUMS + 1, list(named.values())
    sums = [sum(map(tensors.checksum, values[i : i + size])) for i in range(0, len(named), size)]

    def send_all(numbers: list[float]) -> None:
        send(event_type, checksums=dict(zip(list(named)[::size], map(int, numbers))), **fields)

    transfers.send_later(hook, sums, send_all)
