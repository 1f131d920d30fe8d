"""Sends checksums of the buffers that hold learned state, where nothing but the script can keep the ranks' equal."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from .. import holders, loop_calls, mode_layers, module_calls, replicas
from ..hooks import Hook
from ..models import world_size
from ..training import Update, tracker

HOOK = Hook("replica buffers", "replica_buffers")
# Counters, recurrent state, and the estimates of spectral norm and of quantisation are each rank's own.
_PER_RANK = holders.words_of(
    "count counts counter seen step steps num total tokens usage load time hidden state carry mems kv local rank u v "
    "amax"
)


class _Buffer(NamedTuple):
    module: Any
    key: str
    shape: Any


def _find() -> dict[str, _Buffer]:
    named = [(name, each) for name, each, _ in holders.find() if holders.is_a(each, torch.nn.Module)]
    roots = (each() for each in getattr(tracker.model, "roots", ()))
    named += [(type(mode_layers.unwrapped(each)).__name__, each) for each in roots if each is not None]
    modules: dict[int, tuple[str, Any]] = {}
    for name, root in named:
        for path, module in root.named_modules() if "_modules" in vars(root) else ():
            modules.setdefault(id(module), (holders.joined(name, path), module))
    # A copy of such a module, as in a moving average, follows it.
    broadcast = {
        (type(module), key)
        for _, wrapper in modules.values()
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel) and wrapper.broadcast_buffers
        for module in wrapper.modules()
        for key, _ in module._buffers.items()
    }
    return {
        f"{name}.{key}": _Buffer(weakref.ref(module), key, buffer.shape)
        for name, module in modules.values()
        for key, buffer in module._buffers.items()
        if buffer is not None and (type(module), key) not in broadcast and _is_learned(module, key, buffer)
    }


def _is_learned(module: Any, key: str, buffer: Any) -> bool:
    if holders.is_batch_norm(module) or type(module).__module__.startswith(("torch.ao.", "torchmetrics.")):
        return False
    if key in module._non_persistent_buffers_set or holders.is_scratch(key) or _PER_RANK & holders.words_of(key):
        return False
    return holders.is_readable(buffer) and buffer.is_floating_point()


class _Watcher:
    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] | None = None

    def on_step(self, update: Update) -> None:
        updates = tracker.updates
        if world_size() == 1 or tracker.model is None or tracker.model.sharded or self._buffers == {}:
            loop_calls.STEP_DONE.unsubscribe(self.on_step)
        elif update.leads and (updates <= 4 or updates % (8 if updates <= 64 else 64) == 0):
            # A script may make its buffers equal at any time before the next pass.
            module_calls.ENTERED.subscribe(HOOK, self._send)
            loop_calls.BACKWARD.subscribe(HOOK, self._send)

    def _send(self, *_: Any) -> None:
        module_calls.ENTERED.unsubscribe(self._send)
        loop_calls.BACKWARD.unsubscribe(self._send)
        if self._buffers is None:
            self._buffers = _find()
        now = {name: getattr(each.module(), each.key, None) for name, each in self._buffers.items()}
        # A buffer that grows with the input is a cache.
        kept = {
            name: each for name, each in now.items() if each is not None and each.shape == self._buffers[name].shape
        }
        if kept and tracker.model:
            group = tracker.model.replica_group
            replicas.send_checksums(HOOK, "ReplicaBuffers", kept, update=tracker.updates, group=group)


def attach() -> None:
    loop_calls.STEP_DONE.subscribe(HOOK, _Watcher().on_step)
