"""Decides in which updates a model's inputs are read: the early ones, and a few more wherever a repeat is likely.

Between those, a batch on the CPU is only skimmed, which takes one copy of its bytes and no tensor operation.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ... import loader_calls, loop_calls
from ...hooks import Hook
from ...topics import Topic
from ...training import tracker

HOOK = Hook("model inputs", "batches")
EARLY_UPDATES, LAST_SKIM = 12, 128
# How often each sign may begin a further stretch of reading, and how many updates that lasts.
_STRETCHES, _STRETCH = {"epoch": 2, "evaluation": 3, "known sample": 5}, 4
_MAX_PASSES, _MAX_ROWS, _PREFIX_BYTES = 1024, 256, 1024
_MAX_BATCH_BYTES, _MAX_BYTES = 64 << 10, 4 << 20

Subscription = tuple[Topic, Hook, Callable[..., Any]]


class _Reading:
    def __init__(self) -> None:
        self.is_on, self.is_skimming = True, False
        self._until, self._passes_left = EARLY_UPDATES, _MAX_PASSES
        self._stretches: Counter[str] = Counter()
        self._subscriptions: list[Subscription] = []
        self._prefixes: set[int] = set()
        self._known_batches = 0
        self._layouts: dict[tuple[int, Any], tuple[int, int, int]] = {}
        """For a module's id and its input's shape: the bytes of a row's prefix, the bytes to keep, and the rows."""
        self._skimmed: dict[int, tuple[bytes, int] | None] = {}
        self._bytes_left = _MAX_BYTES

    def subscribe(self, topic: Topic, hook: Hook, listener: Callable[..., Any]) -> None:
        """The listener hears of the topic only while inputs are read."""
        self._subscriptions.append((topic, hook, listener))
        topic.subscribe(hook, listener)

    def unsubscribe(self, *listeners: Callable[..., Any]) -> None:
        for topic, _, listener in self._subscriptions:
            if listener in listeners:
                topic.unsubscribe(listener)
        self._subscriptions = [each for each in self._subscriptions if each[2] not in listeners]

    def resume(self, sign: str) -> None:
        if not self.is_on and self._stretches[sign] < _STRETCHES[sign] and self._passes_left > 0:
            self._stretches[sign] += 1
            self.is_on, self._until = True, tracker.updates + _STRETCH
            for topic, hook, listener in self._subscriptions:
                topic.subscribe(hook, listener)

    def pause_if_due(self, _: Any = None) -> None:
        if tracker.updates >= self._until or self._passes_left <= 0:
            self.is_on = False
            for topic, _, listener in self._subscriptions:
                topic.unsubscribe(listener)
            # Once batches begin with known samples, the training set holds nothing new.
            self.is_skimming = bool(self._layouts) and self._known_batches < _STRETCH * _STRETCHES["known sample"] // 2

    def note_pass(self, module: Any, first: Any, is_whole_sample: bool) -> None:
        """`is_whole_sample` is true if the bytes of each row of the first input are what a sample is hashed by."""
        self._passes_left -= 1
        self.pause_if_due()
        if not (first.is_cpu and first.ndim > 1 and first.is_contiguous()):
            return
        size = first.numel() * first.element_size()
        row, address = size // len(first), first.data_ptr()
        prefix, kept = min(row, _PREFIX_BYTES), size if is_whole_sample and size <= _MAX_BATCH_BYTES else 0
        self._layouts[id(module), first.shape] = prefix, kept, len(first)
        self._known_batches += hash(ctypes.string_at(address, prefix)) in self._prefixes
        if tracker.updates < EARLY_UPDATES:
            starts = range(address, address + size, row)[:_MAX_ROWS]
            self._prefixes.update(hash(ctypes.string_at(each, prefix)) for each in starts)

    def skim(self, module: Any, first: Any) -> None:
        update = tracker.updates + 1
        if update > LAST_SKIM:
            self.is_skimming = False
        if type(first) is not torch.Tensor or first.layout is not torch.strided or first.is_nested:
            return
        layout = self._layouts.get((id(module), first.shape))
        if layout is None or not (first.is_cpu and first.is_contiguous()):
            return
        prefix, kept, rows = layout
        size = max(prefix, kept if self._bytes_left > 0 else 0)
        if size > first.nbytes:
            return
        data = ctypes.string_at(first.data_ptr(), size)
        if hash(data[:prefix]) in self._prefixes:
            self.resume("known sample")
        if size == kept and not self.is_on:
            # Of several passes in an update, some may be evaluations that leave gradients on.
            self._skimmed[update] = None if update in self._skimmed else (data, rows)
            self._bytes_left -= size

    def take_skimmed(self) -> list[tuple[int, tuple[bytes, int]]]:
        """The batches that were skimmed since the last call, each with its update, its bytes and its rows."""
        skimmed, self._skimmed = self._skimmed, {}
        return [(update, batch) for update, batch in skimmed.items() if batch is not None]


reading = _Reading()


def attach() -> None:
    reading.subscribe(loop_calls.STEP_DONE, HOOK, reading.pause_if_due)
    loader_calls.BEGUN.subscribe(HOOK, lambda _: reading.resume("epoch") if torch.is_grad_enabled() else None)
