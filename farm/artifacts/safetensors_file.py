"""Memory-maps a safetensors file. The safetensors library is not used, since it needs torch to read bfloat16."""

import json
from functools import partial
from pathlib import Path

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Tensor, cut_short, stored_dtype

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_MAX_HEADER = 100_000_000


def _dtype(code: str) -> str:
    letters = code.rstrip("0123456789")
    return "float8" if code.startswith("F8") else _KINDS[letters] + code[len(letters) :]


def read_safetensors_checkpoint(path: Path, head: bytes) -> Contents | None:
    has_json_header = head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER
    return Contents(weights=read_safetensors(path)) if has_json_header or path.suffix == ".safetensors" else None


def read_safetensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _MAX_HEADER)))
        header.pop("__metadata__", None)
        size = path.stat().st_size
        for name, entry in header.items():
            dtype, (start, end) = _dtype(entry["dtype"]), entry["data_offsets"]
            shape = tuple(entry["shape"])
            raw = partial(np.memmap, path, stored_dtype(dtype), "r", 8 + length + start, shape or (1,))
            tensors[name] = Tensor(shape, dtype, raw)
            if 8 + length + end > size or end - start != tensors[name].size * stored_dtype(dtype).itemsize:
                raise cut_short(path, f"{name} is not all there")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise cut_short(path, "its safetensors header is incomplete or not valid") from None
    return tensors
