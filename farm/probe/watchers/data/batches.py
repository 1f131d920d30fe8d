"""Hashes what each update trains on, to find batches that other ranks share or that come round again."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import loader_calls, loop_calls, module_calls, sources
from ...hooks import Hook, send
from ...models import Model, world_size
from ...training import Update, tracker
from . import epochs, hashes, passes, seeding
from .reading import EARLY_UPDATES, reading

HOOK = Hook("batch hashes", "batches")
_MAX_SITES, _MAX_PARTS, _NOISE_UPDATES, _FETCH_UPDATES = 8, 16, 3, 3


class _UpdateDigests:
    """Sends one checksum of each early update's inputs, and one of the batches that loaders gave for it."""

    def __init__(self) -> None:
        self._inputs: int | None = None
        self._loaded: int | None = None
        self._loaded_shapes: set[Any] = set()
        self._unused_batches = 0
        self._fed_whole, self._source = False, ""
        self._parts: list[int] = []
        self._noise = ""

    def on_batch(self, _: Any, batch: Any) -> None:
        if world_size() > 1 and torch.is_grad_enabled() and (checksum := hashes.digest(batch)) is not None:
            self._loaded = zlib.crc32(b"%d" % checksum, self._loaded or 0)
            self._unused_batches += 1
            self._loaded_shapes |= {each.shape for _, each in hashes.tensors_in(batch) if each.ndim > 1}

    def on_training(self, each: passes.Pass) -> None:
        self._source = self._source or sources.user_line()
        self._fed_whole |= each.inputs[0].shape in self._loaded_shapes
        self._unused_batches -= 1
        for data, _ in each.excerpts.values():
            self._inputs = zlib.crc32(data, self._inputs or 0)
        if world_size() > 1 and tracker.updates < _NOISE_UPDATES and len(self._parts) < _MAX_PARTS:
            self._note_parts(each)

    def _note_parts(self, each: passes.Pass) -> None:
        for name, tensor in each.named:
            data, rows = each.excerpts[id(tensor)]
            # Ranks may agree on one timestep or one length for a whole batch.
            is_varied = data != data[: len(data) // rows] * rows
            self._parts.append(zlib.crc32(data) if is_varied and not passes.NOT_FEATURES.search(name) else 0)
        if not tracker.updates and not self._noise and len(self._parts) > 1:
            self._noise = seeding.find_noise()

    def on_evaluation(self, _: passes.Pass) -> None:
        if self._inputs is None:
            self._loaded, self._unused_batches = None, 0

    def on_step(self, update: Update) -> None:
        if not update.leads:
            return
        # Ranks may each take their own part of a batch that they all load, or their own batch of several.
        unseen = self._inputs is None and module_calls.state.compiled
        loaded = self._loaded if (self._fed_whole and self._unused_batches <= 0) or unseen else None
        if self._inputs is not None or loaded is not None:
            group = _data_parallel_group(tracker.model)
            fields: dict[str, Any] = {"inputs": self._inputs, "loaded": loaded, "group": group}
            fields |= {"parts": self._parts, "noise": self._noise} if self._noise else {}
            send("BatchDigest", update=tracker.updates, world=world_size(), source=self._source, **fields)
        self._inputs, self._loaded, self._fed_whole, self._unused_batches = None, None, False, 0
        self._parts = []
        if tracker.updates >= EARLY_UPDATES:
            self.stop()

    def stop(self) -> None:
        reading.unsubscribe(self.on_batch, self.on_evaluation)
        passes.TRAINING.unsubscribe(self.on_training)
        loop_calls.STEP_DONE.unsubscribe(self.on_step)


def _data_parallel_group(model: Model | None) -> str | None:
    """Names the ranks that should each have their own data. Empty with no wrapper, and None if that is not known."""
    if model is None or world_size() == 1:
        return None
    if model.replica_group or not (model.sharded or (model.managed and model.masters is None)):
        return model.replica_group
    for root in filter(None, (each() for each in model.roots)):
        for module in root.modules():
            if type(module).__name__ == "FullyShardedDataParallel":
                group = module.process_group
            elif any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
                meshes = (each.device_mesh for each in model.trainable.values() if hasattr(each, "device_mesh"))
                # FSDP puts its own dimension before that of tensor parallelism.
                group = next((mesh.get_group(0) for mesh in meshes), None)
            else:
                continue
            return group and ",".join(map(str, torch.distributed.get_process_group_ranks(group)))
    return None


@dataclass
class _Site:
    """The first batch that one line gave to one model in each update."""

    first_update: dict[int, int] = field(default_factory=dict)
    update: int = 0
    period: int = 0
    """How many updates ago the latest batch was last seen. 0 if it was new."""
    settled: bool = False


class _Repeats:
    """Batches may repeat on purpose, so a repeat is reported only if the script meant to draw new ones."""

    def __init__(self) -> None:
        self._sites: dict[tuple[int, str], _Site] = {}
        self._fetched: dict[int, tuple[int | None, set[Any]]] = {}
        """For the first updates, a checksum of the first batch that a loader gave, and the shapes in it."""

    def forget(self) -> None:
        self._sites.clear()

    def on_batch(self, _: Any, batch: Any) -> None:
        if tracker.updates >= _FETCH_UPDATES:
            reading.unsubscribe(self.on_batch)
        elif torch.is_grad_enabled() and tracker.updates + 1 not in self._fetched:
            shapes = {each.shape for _, each in hashes.tensors_in(batch) if each.ndim > 1}
            self._fetched[tracker.updates + 1] = hashes.digest(batch), shapes

    def _ignores_the_loader(self, each: passes.Pass, update: int) -> bool:
        """A graph or a prompt is the same input each time too, but does not have the shape of the loader's batches."""
        alike = {checksum for checksum, shapes in self._fetched.values() if each.inputs[0].shape in shapes}
        return len(alike) == update == _FETCH_UPDATES

    def on_training(self, each: passes.Pass) -> None:
        key, update = (id(each.module), sources.user_line()), tracker.updates + 1
        if key not in self._sites and len(self._sites) < _MAX_SITES:
            self._sites[key] = _Site()
        site = self._sites.get(key)
        if site is None or site.settled or site.update == update:
            return
        checksum = each.checksum
        period = update - site.first_update.get(checksum, update)
        site.first_update[checksum] = update
        # One repeat may be chance. Two in a row, at the same distance, are not.
        if period and period == site.period:
            site.settled = True
            if self._ignores_the_loader(each, update):
                send("Repeat", update=site.update, earlier=site.update - 1, reason="stale", source=key[1])
            else:
                _explain_repeat(site.update, period)
            if all(other.settled for other in self._sites.values()):
                passes.TRAINING.unsubscribe(self.on_training)
        site.update, site.period = update, period


def _explain_repeat(update: int, period: int) -> None:
    if period > 1 and (source := epochs.cached_by_cycle()):
        send("Repeat", update=update, earlier=update - period, reason="cycle", source=source)
    elif source := seeding.find_reseeding(every_step=period == 1):
        send("Repeat", update=update, earlier=update - period, reason="reseeded", source=source)


class _RandomStates:
    """Finds torch's global generator back in a state from which an earlier update drew."""

    def __init__(self) -> None:
        self._drawn_from: dict[int, int] = {}
        """The states from which a forward or a backward pass drew, each with its update."""
        self._seen: dict[int, tuple[int, int]] = {}
        """For each state before a pass, the latest update that had it and a hash of that update's input."""
        self._update = self._state = self._returns = self._stays = 0
        self._on_gpu = False

    def forget(self) -> None:
        self._drawn_from.clear()
        self._seen.clear()
        self._update = 0

    def _read(self) -> int:
        return hash(hashes.bytes_of(torch.cuda.get_rng_state() if self._on_gpu else torch.get_rng_state()))

    def on_training(self, each: passes.Pass) -> None:
        if self._update > tracker.updates:
            return
        self._update, self._on_gpu = tracker.updates + 1, each.inputs[0].is_cuda
        self._state = self._read()
        earlier, checksum = self._seen.get(self._state, (0, each.checksum))
        self._seen[self._state] = self._update, each.checksum
        is_back = checksum != each.checksum
        self._stays += is_back and earlier == self._update - 1
        self._returns = self._returns + 1 if is_back and earlier < self._update - 1 else 0
        source = ""
        if self._state in self._drawn_from:
            earlier, source = self._drawn_from[self._state], seeding.find_seeding() or sources.user_line()
        # Noise that is drawn before the pass leaves the same state as drawing nothing does, so the source must tell.
        elif self._returns == 2:
            source = seeding.find_seeding()
        elif self._stays == 1 and is_back:
            source = seeding.find_reseeded_noise()
        if source or self._state in self._drawn_from:
            send("Repeat", update=self._update, earlier=earlier, reason="random state", source=source)
            self.stop()

    def on_step(self, update: Update) -> None:
        if update.leads and self._update > tracker.updates and self._read() != self._state:
            self._drawn_from[self._state] = self._update

    def stop(self) -> None:
        passes.TRAINING.unsubscribe(self.on_training)
        reading.unsubscribe(self.on_step)


def attach() -> None:
    digests, repeats, states = _UpdateDigests(), _Repeats(), _RandomStates()
    reading.subscribe(loader_calls.BATCH, HOOK, digests.on_batch)
    reading.subscribe(loader_calls.BATCH, HOOK, repeats.on_batch)
    reading.subscribe(passes.EVALUATION, HOOK, digests.on_evaluation)
    loop_calls.STEP_DONE.subscribe(HOOK, digests.on_step)
    reading.subscribe(loop_calls.STEP, HOOK, states.on_step)
    for listener in (digests.on_training, repeats.on_training, states.on_training):
        passes.TRAINING.subscribe(HOOK, listener)
    for forget in (repeats.forget, states.forget):
        passes.on_fresh_start(HOOK, forget)
