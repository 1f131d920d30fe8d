"""Finds the tensors in a batch, and hashes a bounded part of each."""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch

_MAX_LEAVES, _MAX_ITEMS, _MAX_DEPTH = 16, 64, 4
_MAX_VALUES = 1 << 18
_FLOAT_COLUMNS, _INTEGER_COLUMNS = 512, 4096


def is_readable(value: Any) -> bool:
    """True for an ordinary tensor. A subclass's operations may be the user's code, or collectives."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return False
    return (value.is_cpu or value.is_cuda) and value.numel() > 0


def leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields what nested containers hold, each with the innermost key or field that names it."""
    if isinstance(value, collections.UserDict):
        value = value.data
    elif hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", {})
    items: Any
    if isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, (list, tuple)):
        items = zip(getattr(type(value), "_fields", itertools.repeat(name)), value)
    else:
        yield name, value
        return
    for key, item in itertools.islice(items, _MAX_ITEMS if depth < _MAX_DEPTH else 0):
        yield from leaves(item, key if isinstance(key, str) else name, depth + 1)


def tensors_in(value: Any) -> list[tuple[str, Any]]:
    return list(itertools.islice((each for each in leaves(value) if is_readable(each[1])), _MAX_LEAVES))


def excerpt(tensor: Any) -> Any:
    """A row for each of the first samples, on the tensor's device. Which values it takes depends on the shape alone."""
    tensor = tensor.detach() if tensor.ndim else tensor.detach()[None]
    width = tensor.numel() // len(tensor)
    limit = _FLOAT_COLUMNS if tensor.is_floating_point() else _INTEGER_COLUMNS
    if width <= limit and tensor.numel() <= _MAX_VALUES:
        return tensor.reshape(-1, width).contiguous()
    # An odd stride does not stay in one column of an image.
    stride = 1 if width <= limit else (width // limit + 1) | 1
    return tensor[: _MAX_VALUES // min(width, limit)].reshape(-1, width)[:, ::stride].contiguous()


def bytes_of(rows: Any) -> bytes:
    rows = rows.cpu()
    return ctypes.string_at(rows.data_ptr(), rows.numel() * rows.element_size())


def sample_hashes(excerpts: list[tuple[bytes, int]]) -> list[int]:
    """Hashes the rows of several excerpts together, given each one's bytes and rows. They differ between processes."""
    columns = []
    for data, count in excerpts:
        size = len(data) // count
        columns.append([data[start : start + size] for start in range(0, len(data), size)])
    return list(map(hash, zip(*columns)))


def hash_rows(excerpts: list[Any]) -> list[int]:
    return sample_hashes([(bytes_of(each), len(each)) for each in excerpts])


def variety(tensor: Any) -> tuple[bool, float]:
    """Whether a batch's values are continuous, and about how many bits each of its samples holds."""
    rows = excerpt(tensor)[:32, :_FLOAT_COLUMNS].cpu()
    rows = (rows.abs() if rows.is_complex() else rows).double()
    kinds = len(rows.unique())
    per_column = 1 + (rows.sort(0).values.diff(dim=0) != 0).sum(0)
    # With one sample in a batch, its own values are all that there is to go by.
    bits = float(per_column.log2().sum()) if len(rows) > 1 else rows.shape[1] * math.log2(kinds)
    is_fractional = bool((rows != rows.round()).any())
    return is_fractional and kinds > max(0.9 * rows.numel(), 8), bits


def digest(batch: Any) -> int | None:
    """A checksum that is the same in every process. None if the batch holds anything that it cannot take in."""
    checksum = None
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    for _, leaf in itertools.islice(leaves(batch), _MAX_ITEMS):
        if is_readable(leaf) and leaf.is_cpu:
            data = bytes_of(excerpt(leaf))
        elif type(leaf) is array and not leaf.dtype.hasobject:
            data = leaf.flat[:: (leaf.size // _MAX_VALUES) | 1].tobytes()
        elif leaf is None or type(leaf) in (str, bytes, int, float, bool):
            data = ascii(leaf).encode()
        else:
            return None
        checksum = zlib.crc32(data, checksum or 0)
    return checksum
