"""Learns in the first updates how many epochs the script means to run, and how many updates make one."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

import torch

from .. import loader_calls, loop_calls
from ..hooks import Hook
from ..training import Update, tracker
from . import _script

_HOOK = Hook("epoch length", "loop")
_COUNT = r"((n|nb|num|max|total)_?)?(train(ing)?_?)?epochs|(n|nb|num|max|total)_?epoch"
_CURRENT = r"(cur_|current_|i_)?(epoch|ep)(_?(i|idx|index))?"
_LIBRARIES = ("torch.", "accelerate.", "lightning.", "pytorch_lightning.", "transformers.")


class Epochs:
    def __init__(self) -> None:
        self.count: int | None = None
        self.updates: float | None = None
        self.are_long = False
        self.passes = 1
        self._batches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._first_epoch: list[int] = []

    def attach(self) -> None:
        loader_calls.BATCH.subscribe(_HOOK, self._on_batch)
        loop_calls.STEP_DONE.subscribe(_HOOK, self._after_step)

    def _on_batch(self, loader: Any, _: Any) -> None:
        # Before the first update there may be a sanity check, and a framework fetches ahead.
        if loader is not None and tracker.updates:
            self._batches[loader] = self._batches.get(loader, 0) + 1

    def _after_step(self, update: Update) -> None:
        if not update.leads:
            return
        if tracker.updates == 1:
            self._first_epoch = _whole_numbers(_CURRENT)
            counts = set(_whole_numbers(_COUNT)) or _lightning_epochs()
            self.count = counts.pop() if len(counts) == 1 and min(counts) > 0 else None
            return
        self.passes = tracker.backwards
        if len(self._batches) == 1:
            ((loader, batches),) = self._batches.items()
            self.updates = (length := _length_of(loader)) and length / batches
        stays = bool(self._first_epoch) and self._first_epoch == _whole_numbers(_CURRENT)
        self.are_long = self.updates >= 2 if self.updates else stays
        loader_calls.BATCH.unsubscribe(self._on_batch)
        loop_calls.STEP_DONE.unsubscribe(self._after_step)


epochs = Epochs()


def _lightning_epochs() -> set[int]:
    """Lightning is given the number as an argument, and keeps it in its loop."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
        frame = frame.f_back
    count = frame and getattr(frame.f_locals.get("self"), "__dict__", {}).get("max_epochs")
    return {count} if type(count) is int else set()


def _whole_numbers(name: str) -> list[int]:
    return [each for each in _script.settings(name) if type(each) is int]


def _length_of(loader: Any) -> int | None:
    """A sampler of the user's own may shuffle or draw in order to count, so only a library's is asked."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None
    outer = sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        if not type(sampler).__module__.startswith(_LIBRARIES):
            return None
        sampler = vars(sampler).get("batch_sampler", vars(sampler).get("sampler"))
    try:
        return len(outer)
    except TypeError:
        return None
