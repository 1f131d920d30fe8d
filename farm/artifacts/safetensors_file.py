"""Memory-maps a safetensors file. The safetensors library is not used, since it needs torch to read bfloat16."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Place, Tensor, cut_short, stored_dtype

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_MAX_HEADER = 100_000_000


def _dtype_and_shape(code: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    if bits := _PACKED_BITS.get(code):
        # These have no NaN or infinity, so they stay packed. torch counts the last axis in bytes too.
        rows = shape[:-1] if shape and shape[-1] * bits % 8 == 0 else ()
        return "uint8", (*rows, math.ceil(math.prod(shape[len(rows) :]) * bits / 8))
    letters = code.rstrip("0123456789")
    return _FLOAT8.get(code) or _KINDS[letters] + code[len(letters) :], shape


def read_safetensors_checkpoint(path: Path, head: bytes) -> Contents | None:
    has_json_header = head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER
    return Contents(weights=read_safetensors(path)) if has_json_header or path.suffix == ".safetensors" else None


def read_safetensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _MAX_HEADER)))
        notes = header.pop("__metadata__", None) or {}
        # torch.distributed.checkpoint gives each rank's file this name. It notes offsets, but no whole shapes.
        offsets = json.loads(notes.get("DCP_SHARDING_INFO", "{}")) if path.name.startswith("shard-") else {}
        size = path.stat().st_size
        for name, entry in header.items():
            dtype, shape = _dtype_and_shape(entry["dtype"], tuple(entry["shape"]))
            start, end = entry["data_offsets"]
            raw = partial(np.memmap, path, stored_dtype(dtype), "r", 8 + length + start, shape or (1,))
            place = Place(None, tuple(offsets[name]["saved_offsets"])) if name in offsets else None
            tensors[name] = Tensor(shape, dtype, raw, place=place)
            if 8 + length + end > size or end - start != tensors[name].size * stored_dtype(dtype).itemsize:
                raise cut_short(path, f"{name} is not all there")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise cut_short(path, "its safetensors header is incomplete or not valid") from None
    return tensors
