"""Tensors that stay on disk and are read in chunks, so that a large checkpoint needs little memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.artifacts import float8
from farm.events.artifacts import Difference
from farm.util.masking import shorten

Array = NDArray[Any]
_CHUNK = 1 << 22
_STORED_AS = {"bfloat16": "uint16"} | dict.fromkeys(float8.FORMATS, "uint8")
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}


class Damaged(Exception):
    """A file cannot be used. The message completes the sentence "the checkpoint PATH ..."."""


def cut_short(path: Path, evidence: str) -> Damaged:
    return Damaged(f"is damaged or cut short ({path.name}: {evidence})")


@dataclass(frozen=True)
class Place:
    """Where a shard lies in its tensor."""

    shape: tuple[int, ...] | None
    """The shape of the whole tensor. If that was not saved, the tensor ends where its last shard does."""
    position: tuple[int | tuple[int, ...], ...]
    """For each axis, the shard's offset, or the coordinates of its rank on the mesh dimensions that split the axis."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    raw: Callable[[], Array]
    """Returns the stored values, memory-mapped where the format allows."""
    identity: object = None
    """Tied tensors have the same identity."""
    place: Place | None = None
    """Set if this is one shard of a larger tensor."""
    shards: tuple[Tensor, ...] | None = None
    """Set if this was joined from shards."""

    @classmethod
    def of(cls, array: Array) -> Tensor:
        return cls(array.shape, array.dtype.name, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def chunks(self) -> Iterator[Array]:
        flat = self.raw().reshape(-1) if self.size else np.empty(0)
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            if self.dtype in float8.FORMATS:
                chunk = float8.values_of(self.dtype)[chunk.view(np.uint8)]
            yield (chunk.astype(np.uint32) << 16).view(np.float32) if self.dtype == "bfloat16" else chunk


def stored_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(_STORED_AS.get(name, name))


def is_finite(tensor: Tensor, allow_minus_infinity: bool = False) -> bool:
    if "float" not in tensor.dtype and "complex" not in tensor.dtype:
        return True
    if tensor.shards is not None:
        return all(is_finite(shard, allow_minus_infinity) for shard in tensor.shards)
    return all((np.isfinite(chunk) | (allow_minus_infinity and chunk == -np.inf)).all() for chunk in tensor.chunks())


def compare(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, difference: Difference
) -> Difference:
    """Fills in `difference`. A tensor is not missing if another that is tied to it was kept."""
    kept = {expected[name].identity for name in expected if name in found} - {None}
    absent = (name for name in expected if name not in found and expected[name].identity not in kept)
    others = [expected[name] for name in expected if name in found]
    difference.missing = [name for name in absent if not _is_saved_twice(expected[name], others)]
    difference.extra = [name for name in found if name not in expected]
    for name in (name for name in expected if name in found):
        difference.compared += 1
        if len(difference.unequal) < 1000 and (how := _first_difference(found[name], expected[name], tolerance)):
            difference.unequal[name] = how
    return difference


def _is_saved_twice(tensor: Tensor, others: list[Tensor]) -> bool:
    """A distributed checkpoint keeps a copy of a tied matrix under each name. Constant ones are equal by chance."""
    if not tensor.shards or tensor.identity or len(tensor.shape) != 2:
        return False
    first = next(tensor.shards[0].chunks())
    return bool((first != first[0]).any()) and any(
        each.shape == tensor.shape
        and each.shards
        and np.array_equal(next(each.shards[0].chunks()), first)
        and np.array_equal(each.raw(), tensor.raw())
        for each in others
    )


def _first_difference(found: Tensor, expected: Tensor, tolerance: float) -> str:
    """Describes the first difference, or returns an empty string. Integers must be exactly equal."""
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, not {list(expected.shape)}"
    rounding = max(_EPSILON.get(found.dtype, 0), _EPSILON.get(expected.dtype, 0))
    # Half precision flushes tiny values to zero.
    smallest = 2**-24 if "float16" in (found.dtype, expected.dtype) else 0
    if found.dtype in float8.FORMATS and found.dtype != expected.dtype:
        rounding, smallest = float8.rounding_of(found.dtype)
    for number, (actual, wanted) in enumerate(zip(found.chunks(), expected.chunks(), strict=True)):
        if np.array_equal(actual, wanted):
            continue
        if actual.dtype.kind in "OU" or wanted.dtype.kind in "OU":
            index = int(np.argmax(actual.astype(str) != wanted.astype(str)))
            return f"has {shorten(str(actual[index]), 60)!r} at [{index}], not {shorten(str(wanted[index]), 60)!r}"
        wide = np.result_type(actual, wanted, np.float64)
        actual, wanted = actual.astype(wide), wanted.astype(wide)
        with np.errstate(all="ignore"):
            size = np.abs(np.where(np.isfinite(wanted), wanted, 0))
            # A value near zero is judged against the typical size of the values around it.
            allowed = tolerance * np.maximum(size, np.sqrt(np.mean(size**2))) + rounding * size + smallest
            close = np.abs(actual - wanted) <= (allowed if rounding or wide.kind != "f" else 0)
            wrong = ~(close | (actual == wanted) | (np.isnan(actual) & np.isnan(wanted)))
        if wrong.any():
            index = int(np.argmax(wrong))
            position = [int(each) for each in np.unravel_index(number * _CHUNK + index, found.shape)]
            return f"has {actual[index]:.6g}{f' at {position}' if position else ''}, not {wanted[index]:.6g}"
    return ""
