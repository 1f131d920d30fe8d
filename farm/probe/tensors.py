"""Measures tensors on this rank alone, with no collective operation and without waiting for a GPU."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .hooks import Hook

# Readings on their way from the GPU, oldest first: the CUDA event to wait for, and what to do then.
_pending: deque[tuple[Any, Callable[[], None]]] = deque()
_SMALL = 1 << 14
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}


def local(tensor: Any) -> Any:
    """Returns this rank's part, as a plain tensor outside the graph."""
    if type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_sparse):
        return tensor
    tensor = getattr(tensor, "ds_tensor", tensor)
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return tensor._values() if tensor.is_sparse else tensor


def checksum(tensor: Any) -> Any:
    """Sums the bits as integers, so that the smallest change shows and the order of the sum does not matter."""
    flat = local(tensor).contiguous().view(-1)
    bits = flat.view(_AS_INTEGERS[flat.element_size()])
    if bits.dtype is not torch.int32 and bits.numel() % 4 == 0 and bits.storage_offset() % 4 == 0:
        bits = bits.view(torch.int32)
    if bits.numel() <= _SMALL:
        # Changes to a few values often cancel in a plain sum: the biases of two classes move by opposite amounts.
        bits = bits * _multipliers(bits.device)[: bits.numel()]
    return bits.sum(dtype=torch.int32)


@functools.cache
def _multipliers(device: Any) -> Any:
    spread = torch.arange(1, _SMALL + 1, dtype=torch.int32, device=device) * 0x2C1B3C6D
    return (spread ^ (spread >> 15)) | 1


def max_abs(tensor: Any) -> Any:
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


def scalar(value: Any, copy: bool = False) -> Any:
    """Prepares one number for `read_later`. A value that cannot be read fails here, in the hook that took it."""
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


def read_later(hook: Hook, values: Sequence[Any], use: Callable[[list[float]], None]) -> None:
    """Calls `use` with the values as floats: at once on a CPU, and otherwise when the GPU has computed them."""
    on_gpu = [index for index, each in enumerate(values) if getattr(each, "is_cuda", False)]
    if not on_gpu and not _pending:
        use([float(value) for value in values])
        return
    ready = None
    if on_gpu:
        device = values[on_gpu[0]].device
        stacked = torch.stack([values[index].to(device, torch.float64).reshape(()) for index in on_gpu])
        copies = dict(zip(on_gpu, stacked.to("cpu", non_blocking=True)))
        values = [copies.get(index, each) for index, each in enumerate(values)]
        ready = torch.cuda.Event()
        ready.record(torch.cuda.current_stream(device))
    _pending.append((ready, lambda: hook.run(lambda: use([float(value) for value in values]))))
    flush()


def flush(wait: bool = False) -> None:
    while _pending and (wait or _pending[0][0] is None or _pending[0][0].query()):
        ready, deliver = _pending.popleft()
        if ready is not None:
            ready.synchronize()
        deliver()
