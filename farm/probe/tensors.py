"""Measures tensors on this rank alone, with no collective operation and without waiting for a GPU."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

# A GPU may be nearly full, so no tensor of more values than this is ever copied whole.
WHOLE, _PIECES, _LARGEST_PIECE = 1 << 16, 16, 1 << 23
_SMALL = 1 << 14
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}


def local(tensor: Any) -> Any:
    """Returns this rank's part, as a plain tensor outside the graph."""
    if type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_sparse):
        return tensor
    tensor = getattr(tensor, "ds_tensor", tensor)
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return tensor._values() if tensor.is_sparse else tensor


def pieces(tensor: Any) -> Iterator[Any]:
    """Yields a plain tensor's values in order, as flat tensors that are small enough to copy."""
    return _cut(tensor, min(max(tensor.numel() // _PIECES // 4 * 4, WHOLE // 4), _LARGEST_PIECE))


def _cut(tensor: Any, limit: int) -> Iterator[Any]:
    if tensor.numel() <= limit:
        yield tensor.contiguous().view(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    else:
        rows = limit // (tensor.numel() // len(tensor))
        # Four rows fill whole words, which `checksum` reads.
        for part in tensor.split(rows // 4 * 4 or rows) if rows else tensor.unbind():
            yield from _cut(part, limit)


def sample(tensor: Any, count: int) -> Any:
    """About `count` of this rank's values, and the same ones each time. It may be a view of them."""
    tensor = local(tensor)
    # An odd stride does not keep to one column of a matrix.
    stride = tensor.numel() // count | 1
    if tensor.numel() <= WHOLE or tensor.is_contiguous():
        return tensor.reshape(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))


def checksum(tensor: Any) -> Any:
    """Sums the bits as integers, so that the smallest change shows and the order of the sum does not matter."""
    tensor = local(tensor)
    if tensor.numel() > WHOLE and not tensor.is_contiguous():
        return sum(_bits(each).sum(dtype=torch.int32) for each in pieces(tensor))
    bits = _bits(tensor.contiguous().view(-1))
    if bits.numel() <= _SMALL:
        # Changes to a few values often cancel in a plain sum: the biases of two classes move by opposite amounts.
        bits = bits * _multipliers(bits.device)[: bits.numel()]
    elif bits.dtype is not torch.int32:
        # A sum converts all of its input first.
        return sum(each.sum(dtype=torch.int32) for each in pieces(bits))
    return bits.sum(dtype=torch.int32)


def _bits(flat: Any) -> Any:
    bits = flat.view(_AS_INTEGERS[flat.element_size()])
    fills_words = bits.dtype is not torch.int32 and bits.numel() % 4 == 0 and bits.storage_offset() % 4 == 0
    return bits.view(torch.int32) if fills_words else bits


@functools.cache
def _multipliers(device: Any) -> Any:
    spread = torch.arange(1, _SMALL + 1, dtype=torch.int32, device=device) * 0x2C1B3C6D
    return (spread ^ (spread >> 15)) | 1


def max_abs(tensor: Any) -> Any:
    tensor = local(tensor)
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float32)
    if tensor.is_complex() or not tensor.is_contiguous():
        return torch.linalg.vector_norm(tensor, math.inf).float()
    low, high = torch.aminmax(tensor)
    return torch.maximum(-low, high).float()


def magnitude(tensor: Any) -> Any:
    """The sum of the absolute values."""
    return sum(each.abs().sum(dtype=torch.float32) for each in pieces(local(tensor)))


def norm(tensors: Sequence[Any]) -> Any:
    parts = [part for part in map(local, tensors) if part.numel()]
    if not parts:
        return 0.0
    if all(part.dtype is torch.float32 for part in parts):
        norms = torch._foreach_norm(parts)
    else:
        wide = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
        norms = [torch.linalg.vector_norm(part, dtype=wide.get(part.dtype)).float() for part in parts]  # type: ignore[assignment]
    return torch.linalg.vector_norm(torch.stack([each.to(norms[0].device) for each in norms]))


def scalar(value: Any, copy: bool = False) -> Any:
    """Prepares one number for `transfers`. A value that cannot be read fails here, in the hook that took it."""
    if type(value) is torch.Tensor and value.is_cpu:
        return float(value.item())
    if not torch.is_tensor(value):
        return float(value)
    value = local(value)
    if value.is_cuda:
        return value.clone() if copy else value
    require_supported(value)
    return float(value)


def require_supported(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise NotImplementedError(f"reading from {tensor.device.type} would make the job wait")
