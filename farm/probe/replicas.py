"""Sends checksums of what data-parallel ranks must hold alike."""

from __future__ import annotations

from typing import Any

from . import tensors, transfers
from .hooks import Hook, send
from .models import Model, world_size

HOOK = Hook("replica checksums", "replicas")
_FIRST_UPDATES, _INTERVAL, _MAX_CHECKSUMS = 4, 10, 256


def after_update(model: Model, update: int) -> None:
    """Update 0 gives the initial weights."""
    if (update > _FIRST_UPDATES and update % _INTERVAL) or world_size() == 1 or model.sharded:
        return
    kept = {name: p for name, p in model.trainable.items() if not model.replicated or id(p) in model.replicated}
    if kept:
        send_checksums(HOOK, "Replica", kept, update=update, group=model.replica_group, world=world_size())


def send_checksums(hook: Hook, event_type: str, named: dict[str, Any], **fields: Any) -> None:
    # In a large model, neighbouring tensors share a checksum, under the first one's name.
    size, values = len(named) // _MAX_CHECKSUMS + 1, list(named.values())
    sums = [sum(map(tensors.checksum, values[i : i + size])) for i in range(0, len(named), size)]

    def send_all(numbers: list[float]) -> None:
        send(event_type, checksums=dict(zip(list(named)[::size], map(int, numbers))), **fields)

    transfers.send_later(hook, sums, send_all)
