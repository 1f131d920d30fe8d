"""Tensors that stay on disk until they are read, piece by piece."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.events.artifacts import Difference

Array = NDArray[Any]
_PIECE = 1 << 22
_STORED_AS = {"bfloat16": "uint16", "float8": "uint8"}
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}


class Damaged(Exception):
    """Ends the sentence "the checkpoint PATH ..."."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    raw: Callable[[], Array]
    """Mapped, not read, where the format allows."""
    identity: object = None
    """Equal for tensors that are tied."""

    @classmethod
    def of(cls, array: Array) -> Tensor:
        return cls(array.shape, array.dtype.name, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[Array]:
        flat = self.raw().reshape(-1) if self.size else np.empty(0)
        for start in range(0, flat.size, _PIECE):
            piece = flat[start : start + _PIECE]
            yield (piece.astype(np.uint32) << 16).view(np.float32) if self.dtype == "bfloat16" else piece


def stored_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(_STORED_AS.get(name, name))


def is_finite(tensor: Tensor, minus_infinity_is_fine: bool = False) -> bool:
    if "float" not in tensor.dtype and "complex" not in tensor.dtype:
        return True
    return all((np.isfinite(piece) | (minus_infinity_is_fine and piece == -np.inf)).all() for piece in tensor.pieces())


def compare(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, difference: Difference
) -> Difference:
    kept = {expected[name].identity for name in expected if name in found} - {None}
    difference.missing = [name for name in expected if name not in found and expected[name].identity not in kept]
    difference.extra = [name for name in found if name not in expected]
    for name in (name for name in expected if name in found):
        difference.compared += 1
        if len(difference.unequal) < 1000 and (how := _how_unequal(found[name], expected[name], tolerance)):
            difference.unequal[name] = how
    return difference


def _how_unequal(found: Tensor, expected: Tensor, tolerance: float) -> str:
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, not {list(expected.shape)}"
    rounding = max(_EPSILON.get(found.dtype, 0), _EPSILON.get(expected.dtype, 0))
    # Half precision flushes tiny values to zero.
    smallest = 2**-24 if "float16" in (found.dtype, expected.dtype) else 0
    for number, (mine, theirs) in enumerate(zip(found.pieces(), expected.pieces(), strict=True)):
        if np.array_equal(mine, theirs):
            continue
        if mine.dtype.kind in "OU" or theirs.dtype.kind in "OU":
            index = int(np.argmax(mine.astype(str) != theirs.astype(str)))
            return f"has {str(mine[index])[:60]!r} at [{index}], not {str(theirs[index])[:60]!r}"
        wide = np.result_type(mine, theirs, np.float64)
        mine, theirs = mine.astype(wide), theirs.astype(wide)
        with np.errstate(all="ignore"):
            size = np.abs(np.where(np.isfinite(theirs), theirs, 0))
            exact = not rounding and wide.kind == "f"
            allowed = (
                0 if exact else tolerance * np.maximum(size, np.sqrt(np.mean(size**2))) + rounding * size + smallest
            )
            wrong = ~((np.abs(mine - theirs) <= allowed) | (mine == theirs) | (np.isnan(mine) & np.isnan(theirs)))
        if wrong.any():
            index = int(np.argmax(wrong))
            place = [int(each) for each in np.unravel_index(number * _PIECE + index, found.shape)] or ""
            return f"has {mine[index]:.6g}{f' at {place}' if place else ''}, not {theirs[index]:.6g}"
    return ""
