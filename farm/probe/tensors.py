"""Measures tensors on this rank alone: no collective, and no waiting for a GPU."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

_pending: deque[tuple[Any, Any, Callable[[list[float]], None]]] = deque()
_FEW = 1 << 14
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}


def local(tensor: Any) -> Any:
    """This rank's part, as a plain tensor outside the graph."""
    tensor = getattr(tensor, "ds_tensor", tensor)
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return tensor._values() if tensor.is_sparse else tensor


def checksum(tensor: Any) -> Any:
    """Of the bits, so that any change shows and the order of the sum does not."""
    flat = local(tensor).contiguous().view(-1)
    bits = flat.view(_AS_INTEGERS[flat.element_size()])
    if bits.dtype is not torch.int32 and bits.numel() % 4 == 0 and bits.storage_offset() % 4 == 0:
        bits = bits.view(torch.int32)
    if bits.numel() <= _FEW:
        # Changes to a few values often cancel in a plain sum: the biases of two classes move by opposite amounts.
        bits = bits * _scrambled(bits.device)[: bits.numel()]
    return bits.sum(dtype=torch.int32)


@functools.cache
def _scrambled(device: Any) -> Any:
    spread = torch.arange(1, _FEW + 1, dtype=torch.int32, device=device) * 0x2C1B3C6D
    return (spread ^ (spread >> 15)) | 1


def peak(tensor: Any) -> Any:
    tensor = local(tensor)
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(tensor.abs() if tensor.is_complex() else tensor)
    return torch.maximum(-low, high).float()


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


def now(values: Sequence[Any]) -> list[float]:
    """Waits for the device. Only for sampled steps."""
    return [float(value) for value in values]


def later(values: Sequence[Any], use: Callable[[list[float]], None]) -> None:
    """Calls `use` with the numbers: at once on a CPU, and otherwise when the GPU has got that far."""
    device = next((each.device for each in values if torch.is_tensor(each) and each.device.type != "cpu"), None)
    if device is None and not _pending:
        use(now(values))
        return
    done = None
    if device is not None:
        if device.type != "cuda":
            raise NotImplementedError(f"reading from {device.type} would make the job wait")
        on_gpu = [index for index, each in enumerate(values) if torch.is_tensor(each) and each.is_cuda]
        stacked = torch.stack([values[index].to(device, torch.float64).reshape(()) for index in on_gpu])
        copies = dict(zip(on_gpu, stacked.to("cpu", non_blocking=True)))
        values = [copies.get(index, each) for index, each in enumerate(values)]
        done = torch.cuda.Event()
        done.record(torch.cuda.current_stream(device))
    _pending.append((values, done, use))
    flush()


def flush(wait: bool = False) -> None:
    while _pending and (wait or _pending[0][1] is None or _pending[0][1].query()):
        values, done, use = _pending.popleft()
        if done is not None:
            done.synchronize()
        use(now(values))


def root_sum_of_squares(values: Sequence[float]) -> float:
    return math.sqrt(sum(value * value for value in values))
