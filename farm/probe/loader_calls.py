"""Sees the batches that DataLoaders hand to the job, and never asks a loader for one."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from . import module_calls
from .hooks import Hook
from .topics import Topic

HOOK = Hook("data loaders", "batches")
EPOCH = Topic()
"""`(loader)`, when the job begins a pass over a loader."""
BATCH = Topic()
"""`(loader, batch)`. A framework may fetch a batch or a whole update's batches before it trains on any."""
# These give the iterator, which outlives a loader that the script keeps no name for.
BEGUN = Topic()
"""`(iterator)`, just after `EPOCH`."""
INDICES = Topic()
"""`(iterator, indices)`, as the sampler gives those of each early batch. With workers, the first precede `BEGUN`."""
FETCHED = Topic()
"""`(iterator, batch)`, just after `BATCH`."""
EXHAUSTED = Topic()
"""`(iterator)`, when it has run out of batches."""
_EARLY_BATCHES = 8
_loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _note_epoch(iterator: Any, loader: Any) -> None:
    # A loader with persistent workers holds its iterator, so a strong reference would keep both alive.
    _loaders[iterator] = weakref.ref(loader)
    EPOCH.publish(loader)
    BEGUN.publish(iterator)


def _note_batch(iterator: Any, batch: Any) -> None:
    loader = _loaders.get(iterator)
    BATCH.publish(loader and loader(), batch)


def _next_index(original: Any, iterator: Any) -> Any:
    indices = original(iterator)
    if getattr(iterator, "_num_yielded", 0) < _EARLY_BATCHES and not module_calls.is_in_compiled_code():
        INDICES.publish(iterator, indices)
    return indices


def _next(original: Any, iterator: Any) -> Any:
    if module_calls.is_in_compiled_code():
        return original(iterator)
    module_calls.thread_state.fetching += 1
    try:
        batch = original(iterator)
    except StopIteration:
        EXHAUSTED.publish(iterator)
        raise
    finally:
        module_calls.thread_state.fetching -= 1
    if BATCH.listeners and not module_calls.thread_state.fetching:
        HOOK.run(_note_batch, iterator, batch)
    if FETCHED.listeners and not module_calls.thread_state.fetching:
        FETCHED.publish(iterator, batch)
    return batch


def attach() -> None:
    HOOK.after(torch, "utils.data.DataLoader.__iter__", _note_epoch)
    HOOK.wrap(torch.utils.data.dataloader, "_BaseDataLoaderIter.__next__", _next)
    HOOK.wrap(torch.utils.data.dataloader, "_BaseDataLoaderIter._next_index", _next_index)
