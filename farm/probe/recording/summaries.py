"""Sums a tensor up in a few numbers, from which two runs' tensors can be compared but neither can be rebuilt."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from .. import tensors

# A prime, so that no row of a tensor lines up with it.
_FOLD = 2039
# The statistics of fewer values than this would give the values away.
_FEW = 8
_MAX_COPY, _MAX_TENSORS, _MAX_DEPTH = 1 << 28, 8, 3
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_READABLE = (*_FLOATS, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_IGNORED = -100


@functools.cache
def _signs(device: Any) -> Any:
    """A row of ones, and two rows of signs that look random. No generator is touched."""
    mixed = torch.arange(1, _FOLD + 1, dtype=torch.int64, device=device)
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 13)) * 0x2C1B3C6D) & 0x7FFFFFFF
    return torch.stack([torch.ones_like(mixed), (mixed >> 20 & 2) - 1, (mixed >> 25 & 2) - 1]).float()


def plain(tensor: Any) -> Any:
    """This rank's part as an ordinary tensor, or None if it has no values that can be read."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensors.local(tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_nested:
        return None
    if tensor.layout is not torch.strided or tensor.device.type not in ("cpu", "cuda") or not tensor.numel():
        return None
    # FSDP frees a parameter's storage between passes.
    if not tensor.untyped_storage().size():
        return None
    tensor = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype in _READABLE else None


def tensors_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors in nested arguments or results, each with its path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth < _MAX_DEPTH and isinstance(value, (Mapping, list, tuple)):
        items = (
            value.items() if isinstance(value, Mapping) else zip(getattr(value, "_fields", range(len(value))), value)
        )
        for key, each in islice(items, 2 * _MAX_TENSORS):
            if isinstance(key, (str, int)):
                yield from tensors_in(each, f"{name}.{key}" if name else str(key), depth + 1)


class Summaries:
    """A table of summaries. They stay on their device until `read`, which waits for it."""

    def __init__(self) -> None:
        self._rows: list[tuple[Any, ...]] = []
        self._seen: dict[int, tuple[Any, int, int]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, tensor: Any, private: bool = False) -> int:
        """Returns the summary's place in the table. Samples and weights are `private`."""
        shape = getattr(tensor, "ds_shape", None) or (() if _has_no_shape(tensor) else tensor.shape)
        kind = f"{str(tensor.dtype)[6:]}[{','.join(map(str, shape))}]"
        # Selective checkpointing counts the operators that it sees, and must not see ours.
        values = plain(tensor)
        with torch._C._DisableTorchDispatch():
            self._rows.append((kind,) if values is None else (kind, *_measure(values, private)))
        return len(self._rows) - 1

    def add_all(self, value: Any, private: bool = False) -> dict[str, int]:
        """One module's output is the next one's input, so a tensor that has not changed is summed up only once."""
        found = {}
        for name, tensor in islice(tensors_in(value), _MAX_TENSORS):
            version = -1 if tensor.is_inference() else tensor._version
            seen = self._seen.get(id(tensor))
            if seen is None or seen[0]() is not tensor or seen[1] != version:
                seen = self._seen[id(tensor)] = weakref.ref(tensor), version, self.add(tensor, private)
            found[name] = seen[2]
        return found

    def read(self) -> list[list[Any]]:
        return [_read(*row) for row in self._rows]


def _has_no_shape(tensor: Any) -> bool:
    return tensor.is_nested or torch.nn.parameter.is_lazy(tensor)


def _measure(values: Any, private: bool) -> tuple[Any, ...]:
    count, checksum = values.numel(), tensors.checksum(values)
    if count < _FEW and (private or not values.is_floating_point()):
        return (checksum,)
    if count <= tensors.WHOLE or (values.is_contiguous() and values.dtype in _FLOATS):
        norm, folded = _fold(values.reshape(-1))
    else:
        norms, folded, start = [], torch.zeros(_FOLD, dtype=torch.float32, device=values.device), 0
        for piece in tensors.pieces(values):
            norm, part = _fold(piece)
            folded += torch.nn.functional.pad(part, (0, _FOLD - len(part))).roll(start)
            norms.append(norm)
            start += len(piece)
        norm = torch.linalg.vector_norm(torch.stack(norms))
    return checksum, count, norm, (_signs(values.device)[:, :count] * folded).sum(1)


def _fold(flat: Any) -> tuple[Any, Any]:
    """Returns the norm, and the sums of the values that lie `_FOLD` apart."""
    folded = flat = flat if flat.dtype in _FLOATS else flat.float()
    if len(flat) > _FOLD:
        rest = len(flat) % _FOLD
        folded = flat[: len(flat) - rest].view(-1, _FOLD).sum(0, dtype=torch.float32)
        if rest:
            folded[:rest] += flat[-rest:]
    return torch.linalg.vector_norm(flat, dtype=torch.float32), folded


def _read(kind: str, checksum: Any = None, count: int = 0, norm: Any = None, sums: Any = None) -> list[Any]:
    """Gives the kind, a hash, the root mean square, the mean, and two projections of the tensor's direction.

    The projections of two tensors differ by about their relative distance. The third item is None for NaN or infinity.
    """
    if norm is None:
        return [kind] if checksum is None else [kind, int(checksum)]
    size, (total, *projections) = float(norm), sums.tolist()
    if not math.isfinite(size + total):
        return [kind, int(checksum), None]
    rounded = [float(f"{each:.7g}") for each in (size / math.sqrt(count), total / count)]
    return [kind, int(checksum), *rounded, *(round(each / (size or 1), 7) for each in projections)]


def describe_samples(tensor: Any) -> dict[str, Any]:
    """How many distinct samples a batch has, a hash that ignores their order, and its share of ignored targets."""
    values = plain(tensor)
    if values is None or not values.dim() or values.numel() > _MAX_COPY:
        return {}
    with torch._C._DisableTorchDispatch():
        rows = values.reshape(len(values), -1)
        columns = rows[:, :: rows.shape[1] // _FOLD + 1].double()
        keys = (columns * torch.arange(1, columns.shape[1] + 1, device=values.device).double().sqrt()).sum(1)
        found = {"distinct": len(keys.unique()), "unordered": int(tensors.checksum(keys.sort().values))}
    return found | share_ignored(values, _IGNORED)


def share_ignored(tensor: Any, index: int) -> dict[str, float]:
    values = plain(tensor)
    if values is None or values.dtype not in (torch.int64, torch.int32):
        return {}
    with torch._C._DisableTorchDispatch():
        return {"ignored": round(int((values == index).sum()) / values.numel(), 4)}


def not_finite(named: dict[str, Any]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity. This waits for the device."""
    values = {name: plain(each) for name, each in named.items() if each is not None}
    return [name for name, each in values.items() if each is not None and not math.isfinite(tensors.max_abs(each))]
