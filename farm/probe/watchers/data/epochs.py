"""Compares how each pass over a DataLoader begins with how the one before it did."""

from __future__ import annotations

import itertools
import linecache
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import loader_calls, sources
from ...hooks import Hook, send
from ...training import tracker
from . import hashes, passes, seeding, splits
from .reading import EARLY_UPDATES

HOOK = Hook("epochs", "batches")
# Fewer different indices than this could come in the same order by chance.
_ENOUGH_INDICES = 8
_MAX_LOADERS, _MAX_EPOCHS, _MAX_BATCHES = 32, 8, 64
_RESTARTS = 3


@dataclass(eq=False)
class _Epoch:
    """The start of one pass over a loader."""

    iterator: weakref.ref[Any]
    dataset: weakref.ref[Any] | None
    key: tuple[str, int]
    indices: list[Any]
    """The first that the sampler gave. None are kept for an iterable dataset."""
    seed: int
    update: int
    previous: _Epoch | None
    digests: list[int | None] = field(default_factory=list)
    batches: int = 0
    progress: tuple[int, int] = (0, 0)
    """The counts of updates and backward passes at its first batch."""
    trains: bool = False
    fed_training: bool | None = None
    """Whether the first pass of a trained model after its first batch was a training pass."""
    finished: bool = False
    restarts: int = 0
    shuffler: type | None = None
    """The class of the sampler or the dataset that says that it shuffles. It is looked for once the loader trains."""

    def begins_like(self, other: _Epoch) -> bool:
        if self.indices:
            return all(one == two for one, two in zip(self.indices, other.indices))
        shared = list(zip(self.digests, other.digests))
        return bool(shared) and all(one is not None and one == two for one, two in shared)


class _Epochs:
    def __init__(self) -> None:
        self.latest: dict[tuple[str, int], _Epoch] = {}
        self._counts: dict[tuple[str, int], int] = {}
        self._open: dict[int, _Epoch] = {}
        self._indices: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]]] = weakref.WeakKeyDictionary()
        self._run = 0
        self.trained_splits: dict[int, splits.Split | None] = {}

    def forget(self) -> None:
        self.latest.clear()
        self.trained_splits.clear()
        self._run += 1

    def _indices_of(self, iterator: Any) -> list[Any]:
        # Workers are given indices before the pass is announced, and persistent ones keep their iterator.
        sampler, indices = self._indices.get(iterator, (None, []))
        if sampler is not iterator._sampler_iter:
            sampler, indices = self._indices[iterator] = iterator._sampler_iter, []
        return indices

    def on_indices(self, iterator: Any, batch: Any) -> None:
        if len(indices := self._indices_of(iterator)) < 2 * _ENOUGH_INDICES:
            batch = batch.tolist() if hashes.is_readable(batch) and batch.is_cpu else batch
            indices += [
                each for each in (batch[:_MAX_BATCHES] if type(batch) is list else [batch]) if type(each) is int
            ]

    def on_begin(self, iterator: Any) -> None:
        # A script may build a new loader for each epoch.
        dataset = iterator._dataset
        key = sources.user_line(), id(dataset)
        if self._counts.get(key, 0) >= _MAX_EPOCHS or (key not in self._counts and len(self._counts) >= _MAX_LOADERS):
            return
        self._counts[key] = self._counts.get(key, 0) + 1
        previous = self.latest.get(key)
        if previous is not None:
            previous.previous = None
            # A new dataset may have the id of one that is gone.
            previous = previous if previous.dataset is None or previous.dataset() is dataset else None
        references = weakref.ref(iterator), weakref.ref(dataset) if type(dataset).__weakrefoffset__ else None
        epoch = _Epoch(*references, key, self._indices_of(iterator), iterator._base_seed, tracker.updates + 1, previous)
        self.latest[key] = self._open[id(iterator)] = epoch
        self._listen()

    def on_end(self, iterator: Any) -> None:
        for epoch in self.latest.values():
            epoch.finished |= epoch.iterator() is iterator

    def _listen(self) -> None:
        self._open = {
            key: each for key, each in self._open.items() if each.iterator() is not None and not each.finished
        }
        if self._open:
            loader_calls.FETCHED.subscribe(HOOK, self.on_batch)
        else:
            loader_calls.FETCHED.unsubscribe(self.on_batch)

    def on_pass(self, each: passes.Pass) -> None:
        if passes.is_trained(each.module):
            for epoch in self.latest.values():
                if epoch.batches and epoch.fed_training is None:
                    epoch.fed_training = torch.is_grad_enabled()
        if tracker.updates >= EARLY_UPDATES:
            passes.TRAINING.unsubscribe(self.on_pass)
            passes.EVALUATION.unsubscribe(self.on_pass)

    def on_batch(self, iterator: Any, batch: Any) -> None:
        epoch = self._open.get(id(iterator))
        if epoch is None or epoch.iterator() is not iterator:
            self._listen()
            return
        epoch.batches += 1
        if not epoch.indices and epoch.batches <= 2:
            epoch.digests.append(hashes.digest(batch))
        if epoch.batches == 1:
            epoch.progress = tracker.updates, tracker.backwards
            self._note_restart(iterator, epoch)
        elif not epoch.trains and epoch.progress != (tracker.updates, tracker.backwards) and torch.is_grad_enabled():
            epoch.trains, epoch.shuffler = True, _shuffler(iterator)
            self._announce(iterator, epoch)
        is_known = epoch.trains and (not epoch.indices or len(epoch.indices) >= _ENOUGH_INDICES)
        if is_known:
            self._compare(epoch)
        if is_known or epoch.batches >= _MAX_BATCHES:
            del self._open[id(iterator)]
            self._listen()

    def _announce(self, iterator: Any, epoch: _Epoch) -> None:
        fields = {"loader": f"{self._run}:{epoch.key[1]}", "workers": iterator._num_workers, "seed": epoch.seed}
        if epoch.key[1] not in self.trained_splits:
            split = self.trained_splits[epoch.key[1]] = splits.split_of(iterator)
            fields["subset"] = split.checksum() if split and splits.is_sharded_by_rank(iterator) else None
            fields["shuffle_seed"] = splits.shuffle_seed(iterator)
        send("EpochBegan", update=epoch.update, dataset=type(iterator._dataset).__name__, source=epoch.key[0], **fields)

    def _note_restart(self, iterator: Any, epoch: _Epoch) -> None:
        previous = epoch.previous
        if previous is None or previous.finished or not previous.fed_training or epoch.update - previous.update > 1:
            return
        has_more = not epoch.indices or previous.batches < _length(iterator._index_sampler)
        if has_more and epoch.progress != previous.progress and epoch.begins_like(previous) and _is_scripts_own_pass():
            epoch.restarts = previous.restarts + 1
            if epoch.restarts == _RESTARTS - 1:
                earlier = max(previous.update - 1, 1)
                send("Repeat", update=previous.update, earlier=earlier, reason="restarted", source=epoch.key[0])

    def _compare(self, epoch: _Epoch) -> None:
        previous = epoch.previous
        if previous is None or not previous.trains or not epoch.begins_like(previous):
            return
        shared = epoch.indices[: len(previous.indices)]
        if epoch.indices and (len(set(shared)) < _ENOUGH_INDICES or shared == sorted(shared)):
            return
        if (shuffler := epoch.shuffler) is not None:
            takes_epoch = hasattr(shuffler, "set_epoch") and epoch.seed != previous.seed
            reason = "set_epoch" if takes_epoch or issubclass(shuffler, _DISTRIBUTED) else "same order"
            source = epoch.key[0] if reason == "set_epoch" else seeding.find_seeding() or epoch.key[0]
            fields = {"reason": reason, "what": shuffler.__name__, "source": source}
            send("Repeat", update=epoch.update, earlier=previous.update, **fields)


_epochs = _Epochs()
_DISTRIBUTED = torch.utils.data.DistributedSampler


def _length(sampler: Any) -> float:
    """The length of a user's own sampler may take long to compute, or draw random numbers."""
    inner = vars(sampler).get("sampler", sampler) if hasattr(sampler, "__dict__") else sampler
    is_torchs = all(type(each).__module__.startswith("torch.") for each in (sampler, inner))
    return len(sampler) if is_torchs else float("inf")


def _is_scripts_own_pass() -> bool:
    """False under a trainer, which begins a pass early only if it is told to, as by Lightning's `overfit_batches`."""
    frame = next(sources.user_frames(), None)
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return "next" in line or "for " in line


def _shuffler(iterator: Any) -> type | None:
    is_stream = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
    candidates = [iterator._dataset] if is_stream else splits.samplers_of(iterator)
    for each in reversed(candidates):
        flag = getattr(each, "__dict__", {}).get("shuffle")
        if flag is True or (flag is not False and "RandomSampler" in type(each).__name__) or seeding.shuffles(each):
            return type(each)
    return None


def trained_splits() -> list[splits.Split]:
    return [each for each in _epochs.trained_splits.values() if each is not None]


def cached_by_cycle() -> str:
    """The line that began the only pass over a shuffling loader, if `itertools.cycle` now replays that pass."""
    for key, epoch in _epochs.latest.items():
        is_only_pass = epoch.trains and epoch.finished and epoch.previous is None
        if is_only_pass and epoch.shuffler is not None:
            file, _, line = key[0].rpartition(":")
            named = "cycle(" in linecache.getline(file, int(line or 0))
            if named or any(type(each) is itertools.cycle for each in sources.user_variables().values()):
                return key[0]
    return ""


def attach() -> None:
    loader_calls.BEGUN.subscribe(HOOK, _epochs.on_begin)
    loader_calls.EXHAUSTED.subscribe(HOOK, _epochs.on_end)
    loader_calls.INDICES.subscribe(HOOK, _epochs.on_indices)
    passes.TRAINING.subscribe(HOOK, _epochs.on_pass)
    passes.EVALUATION.subscribe(HOOK, _epochs.on_pass)
    passes.on_fresh_start(HOOK, _epochs.forget)
