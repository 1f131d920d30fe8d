"""Reads which part of a dataset a loader covers, which shows an overlap whatever the dataset's size or augmentation."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from . import hashes

_MAX_INDICES = 1 << 20
_data: Any = torch.utils.data
_WHOLE = (_data.SequentialSampler, _data.RandomSampler, _data.DistributedSampler)


@dataclass
class Split:
    dataset: weakref.ref[Any]
    indices: set[int] | None
    """None for the whole dataset."""

    def checksum(self) -> int | None:
        return None if self.indices is None else zlib.crc32(b"%d" % sum(each * each for each in self.indices))


def samplers_of(iterator: Any) -> list[Any]:
    """A loader's sampler and those inside it, outermost first."""
    found = [iterator._index_sampler]
    for _ in range(3):
        attributes = getattr(found[-1], "__dict__", {})
        if (inner := attributes.get("sampler", attributes.get("batch_sampler"))) is not None:
            found.append(inner)
    return found


def _as_list(indices: Any) -> list[int] | None:
    is_array = type(indices).__module__ == "numpy" or (hashes.is_readable(indices) and indices.is_cpu)
    if not (is_array or type(indices) in (list, tuple, range)) or len(indices) > _MAX_INDICES:
        return None
    listed = indices.tolist() if is_array else list(indices)
    return listed if all(type(each) is int for each in listed) else None


def split_of(iterator: Any) -> Split | None:
    """None if the sampler or a `Subset` picks its samples in a way that cannot be read."""
    dataset, sampler = iterator._dataset, samplers_of(iterator)[-1]
    layers = [sampler.indices] if type(sampler) is _data.SubsetRandomSampler else []
    if not layers and type(sampler) not in _WHOLE:
        return None
    while type(dataset) is _data.Subset:
        dataset, layers = dataset.dataset, [*layers, dataset.indices]
    indices = None
    for layer in map(_as_list, layers):
        if layer is None or (indices and max(indices) >= len(layer)):
            return None
        indices = layer if indices is None else [layer[each] for each in indices]
    if not type(dataset).__weakrefoffset__:
        return None
    return Split(weakref.ref(dataset), None if indices is None else set(indices))


def is_sharded_by_rank(iterator: Any) -> bool:
    """True if the sampler deals one dataset out to several ranks, and so takes it to be the same in all of them."""
    attributes = (getattr(each, "__dict__", {}) for each in samplers_of(iterator))
    return any(each.get("num_replicas", each.get("num_processes")) not in (None, 1) for each in attributes)


def shuffle_seed(iterator: Any) -> int | None:
    """A subclass may shuffle in another way, so only torch's own sampler is read."""
    sampler = samplers_of(iterator)[-1]
    is_shared = type(sampler) is _data.DistributedSampler and sampler.shuffle and sampler.num_replicas > 1
    return int(sampler.seed + sampler.epoch) if is_shared else None
