"""Joins the shards of a tensor, which FSDP and tensor parallelism spread over the ranks' files."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Array, Damaged, Place, Tensor, stored_dtype
from farm.util.text import show_names

RANK_IN_NAME = re.compile(r"(?<=rank)[-_]?\d+|(?<=shard)[-_]?\d+")


def name_without_rank(name: str) -> str:
    """What the files that the ranks wrote of one state dict have in common."""
    return (RANK_IN_NAME if RANK_IN_NAME.search(name) else re.compile(r"\d+")).sub("*", name)


def joined(shape: tuple[int, ...], shards: Sequence[Tensor]) -> Tensor:
    """The whole tensor. It is put together in memory only if its values are compared."""
    largest = max(shards, key=lambda each: each.size)
    filled = tuple(each for each in shards if each.size)
    return Tensor(shape, largest.dtype, partial(_assemble, shape, filled), largest.identity, shards=filled)


def _assemble(shape: tuple[int, ...], shards: Sequence[Tensor]) -> Array:
    whole = np.zeros(shape, stored_dtype(shards[0].dtype))
    starts = [_starts(shards, axis) for axis in range(len(shape))]
    for shard in shards:
        corner = [starts[axis][key] for axis, key in enumerate(_position(shard))]
        region = tuple(slice(start, start + size) for start, size in zip(corner, shard.shape, strict=True))
        whole[region] = shard.raw().reshape(shard.shape)
    return whole


def _position(shard: Tensor) -> tuple[int | tuple[int, ...], ...]:
    assert shard.place
    return shard.place.position


def _starts(shards: Sequence[Tensor], axis: int) -> dict[int | tuple[int, ...], int]:
    """Turns positions on one axis into offsets. Shards with mesh coordinates lie end to end, in that order."""
    sizes = dict(sorted({_position(shard)[axis]: shard.shape[axis] for shard in shards}.items()))
    ends = accumulate(sizes.values())
    return {key: key if isinstance(key, int) else end - sizes[key] for key, end in zip(sizes, ends, strict=True)}


def _extent(shards: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(
        max(_starts(shards, axis)[_position(each)[axis]] + each.shape[axis] for each in shards)
        for axis in range(len(shards[0].shape))
    )


def expect_whole(tensors: dict[str, Tensor], hint: str = "") -> None:
    """Replicas of a shard have the same position, and count once."""
    lacking = [
        name
        for name, tensor in tensors.items()
        if tensor.shards is not None
        and sum({_position(each): each.size for each in tensor.shards}.values()) < tensor.size
    ]
    if lacking:
        raise Damaged(f"has only some of the shards of {show_names(lacking, 3)}{hint}")


def join_ranks(parts: dict[str, Contents]) -> None:
    """Moves the shards of each weight to the first file that has one."""
    groups: dict[str, list[str]] = {}
    for name in parts:
        groups.setdefault(name_without_rank(name), []).append(name)
    for names in groups.values():
        files = [parts[name] for name in names]
        if any(tensor.place for file in files for tensor in file.weights.values()):
            _join_files(files)
        elif RANK_IN_NAME.search(names[0]):
            # A tensor with fewer rows than there are ranks leaves the last ranks nothing to save.
            filled = {name for file in files for name, tensor in file.weights.items() if tensor.size}
            for file in files:
                file.weights = {name: each for name, each in file.weights.items() if each.size or name not in filled}


def _join_files(files: list[Contents]) -> None:
    holders: dict[str, list[Contents]] = {}
    for file in files:
        for name in file.weights:
            holders.setdefault(name, []).append(file)
    for name, (first, *rest) in holders.items():
        place: Place | None = first.weights[name].place
        if place and all((other := each.weights[name].place) and other.shape == place.shape for each in rest):
            shards = [each.weights.pop(name) for each in (first, *rest)]
            first.weights[name] = joined(_extent(shards) if place.shape is None else place.shape, shards)
        else:
            # Every rank saves its own copy of a buffer.
            for each in rest:
                each.others[name] = each.weights.pop(name)
