"""Checks that a GGUF file holds all the data that its header lists, and reads the tensors that are not quantized."""

import math
import struct
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Tensor, cut_short, stored_dtype

_STRING, _ARRAY = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_FLOATS = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
# The values and the bytes in one block of each type of tensor. Of other types, only the start is checked.
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 28: (1, 8), 30: (1, 2),
}  # fmt: skip


def read_gguf(path: Path, head: bytes) -> Contents | None:
    if not head.startswith(b"GGUF"):
        return None
    if len(head) >= 8 and int.from_bytes(head[4:8], "little") not in (2, 3):
        return Contents.unread(path.name, "that it is not empty, since the farm does not know this version of GGUF")
    try:
        with path.open("rb") as file:
            entries, start = _read_header(file)
    except (struct.error, KeyError, OverflowError, MemoryError, OSError):
        raise cut_short(path, "its GGUF header is incomplete") from None
    contents = Contents(opaque=True)
    for name, shape, kind, offset in entries:
        values, size = _BLOCKS.get(kind, (math.prod(shape) or 1, 1))
        if start + offset + math.prod(shape) // values * size > path.stat().st_size:
            raise cut_short(path, f"{name} is not all there")
        if dtype := _FLOATS.get(kind):
            raw = partial(np.memmap, path, stored_dtype(dtype), "r", start + offset, shape or (1,))
            # GGUF renames and rearranges tensors, so they are not weights that could be compared with a source.
            contents.others[name] = Tensor(shape, dtype, raw)
    if quantized := len(entries) - len(contents.others):
        contents.unchecked = [f"{quantized} quantized tensors in {path.name} (checked: their place in the file)"]
    return contents if entries else Contents()


def _read_header(file: IO[bytes]) -> tuple[list[tuple[str, tuple[int, ...], int, int]], int]:
    """Returns each tensor's name, shape, type and offset, and where the tensors' data begins."""

    def number(code: str) -> int:
        return int(struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0])

    def text() -> str:
        return file.read(number("Q")).decode(errors="replace")

    def skip(kind: int, count: int = 1) -> None:
        if kind in _VALUE_BYTES:
            file.seek(_VALUE_BYTES[kind] * count, 1)
            return
        for _ in range(count):
            if kind == _STRING:
                text()
            elif kind == _ARRAY:
                skip(number("I"), number("Q"))
            else:
                raise KeyError(kind)

    file.seek(8)
    tensors, settings, alignment = number("Q"), number("Q"), 32
    for _ in range(settings):
        name, kind = text(), number("I")
        if name == "general.alignment":
            alignment = number("I") or alignment
        else:
            skip(kind)
    entries = [
        (text(), tuple(number("Q") for _ in range(number("I")))[::-1], number("I"), number("Q")) for _ in range(tensors)
    ]
    return entries, file.tell() + -file.tell() % alignment
