"""What the recorder keeps all through a run: a hash of each update's data, and each change of mode or setting."""

from __future__ import annotations

import ctypes
import math
import zlib
from typing import Any

import torch

from ..hooks import send
from .model_tree import ModelTree
from .settings import settings_of_group
from .summaries import not_finite, tensors_in

MAX_HASHES = 2048
_BYTES, _HASHES_AT_ONCE = 1024, 128
# A setting that changes more often than this is on a schedule.
_MAX_CHANGES, _MAX_NAMES = 8, 50
# Modes and settings are looked at in each of the first updates, and then at intervals.
_EVERY_UPDATE, _INTERVAL = 32, 8


class Trail:
    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree
        self._hashes: list[int | None] = []
        self._sent = self._not_finite_at = 0
        self._batch = self._input = 0
        self._loaded: dict[int, int] = {}
        self._latest_loader = 0
        self._modules: list[tuple[str, Any]] = []
        self._parameters: list[tuple[str, Any]] = []
        self._modes: list[bool] = []
        self._trainable: list[bool] = []
        self._groups: dict[tuple[int, int], dict[str, Any]] = {}
        self._latest: tuple[int, list[Any]] = 0, []
        self._looked_at = 0
        self._changes: dict[str, int] = {}

    def see_batch(self, iterator: Any, batch: Any) -> None:
        loader = self._latest_loader = id(iterator._index_sampler)
        self._loaded[loader] = _hash(batch, self._loaded.get(loader, 0))

    def see_pass(self, call: Any) -> None:
        """Only the batches that a pass with gradients follows are the update's."""
        if torch.is_grad_enabled():
            self._batch = self._loaded.get(self._latest_loader, self._batch)
            self._input = self._input or _hash(call.args[0] if call.args else call.kwargs, 0)

    def before_update(self, number: int, optimizers: list[Any]) -> None:
        if number <= MAX_HASHES:
            self._hashes.append(self._input ^ (self._batch >> 1) or None)
            self._batch, self._input, self._loaded = 0, 0, {}
            if len(self._hashes) == _HASHES_AT_ONCE:
                self._flush()
        if number == 1:
            self._modules = [(str(n), each) for n, each in enumerate(self._tree.modules) if each is not None]
            self._parameters = list(self._tree.parameters.items())
        self._latest = number, optimizers
        if number <= _EVERY_UPDATE or number % _INTERVAL == 0:
            self._look(number, optimizers)

    def see_norm(self, number: int, norm: Any) -> None:
        """Call this before clipping spreads a NaN to every gradient. A norm on a GPU is not waited for."""
        is_readable = type(norm) is float or (type(norm) is torch.Tensor and norm.is_cpu)
        if not is_readable or math.isfinite(norm) or number == self._not_finite_at:
            return
        if keys := not_finite({key: each.grad for key, each in self._tree.parameters.items()}):
            self._not_finite_at = number
            self._send("not finite", update=number, keys=keys[:_MAX_NAMES], count=len(keys))

    def _look(self, number: int, optimizers: list[Any]) -> None:
        modes = [module.training for _, module in self._modules]
        trainable = [parameter.requires_grad for _, parameter in self._parameters]
        if modes != self._modes:
            self._note_flags(number, self._modules, self._modes, modes, ("eval", "train"))
        if trainable != self._trainable:
            self._note_flags(number, self._parameters, self._trainable, trainable, ("frozen", "trainable"))
        self._modes, self._trainable = modes, trainable
        for index, optimizer in enumerate(optimizers):
            for place, group in enumerate(getattr(optimizer, "param_groups", ())):
                # The first group's learning rate has a series of its own.
                now = group | {"params": len(group["params"]), "lr": None}
                before = self._groups.setdefault((index, place), now)
                if any(each is not before.get(name) for name, each in now.items()):
                    self._groups[index, place] = now
                    self._note_settings(number, place, before, now)
        self._looked_at = number

    def _note_flags(self, number: int, named: list[Any], before: list[bool], now: list[bool], words: Any) -> None:
        for value, word in enumerate(words):
            if keys := [key for (key, _), was, flag in zip(named, before, now) if was != flag == value]:
                self._send(word, update=number, keys=keys[:_MAX_NAMES], count=len(keys))

    def _note_settings(self, number: int, place: int, before: dict[str, Any], now: dict[str, Any]) -> None:
        old, new = (settings_of_group(each) | {"size": each["params"]} for each in (before, now))
        for name, value in new.items():
            if old.get(name, value) != value:
                self._send(f"group {place}: {name}", update=number, old=old[name], new=value)

    def _send(self, what: str, **change: Any) -> None:
        self._changes[what] = self._changes.get(what, 0) + 1
        if self._changes[what] <= _MAX_CHANGES:
            send("Recorded", part="change", content={"what": what, "after": self._looked_at, **change})

    def close(self, was_stopped: bool) -> None:
        """A script that ends may well put its model in eval mode, but one that is stopped is still training."""
        if was_stopped and self._looked_at < self._latest[0]:
            self._look(*self._latest)
        self._flush()

    def _flush(self) -> None:
        hashes, self._hashes = self._hashes, []
        if hashes:
            send("Recorded", part="hashes", content={"first": self._sent + 1, "hashes": hashes})
            self._sent += len(hashes)


def _hash(value: Any, start: int) -> int:
    """Reads the start of each tensor straight from memory, which takes no operator. A GPU's tensors are left out."""
    for tensor in (value,) if type(value) is torch.Tensor else (each for _, each in tensors_in(value)):
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
            tensor = tensor if tensor.is_contiguous() else tensor.detach()[:1].contiguous()
            if address := tensor.data_ptr():
                start = zlib.crc32(ctypes.string_at(address, min(tensor.nbytes, _BYTES)), start)
    return start
