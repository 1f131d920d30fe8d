"""Reads what `torch.save` wrote, without torch and without running anything that its pickle names."""

from __future__ import annotations

import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from farm.artifacts.tensors import Array, Damaged, Tensor, stored_dtype

_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_DEPTH = 40


class Inert:
    """Stands for any class or function, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Inert:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state = self.state if isinstance(self.state, dict) else {}
        self.state[key] = value

    def __call__(self, *arguments: Any) -> Inert:
        return Inert(*arguments)

    def append(self, item: Any) -> None:
        self.arguments += (item,)


class _Ordered(dict[Any, Any]):
    """An OrderedDict, which may carry attributes."""


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], bytes_of: Callable[[str], Array], owner: object) -> None:
        super().__init__(file, encoding="latin1")
        self._bytes_of, self._owner = bytes_of, owner
        self.storages: dict[str, tuple[str, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: self._tensor(*arguments)
        if name.startswith("_rebuild_parameter"):
            return lambda data, *_: data
        if name.startswith("_rebuild_from_type"):
            return lambda rebuild, kind, arguments, state: _subclass(rebuild(*arguments), state)
        if (module, name) == ("torch", "Size"):
            return tuple
        return _Ordered if name == "OrderedDict" else type(name, (Inert,), {})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return type("Class", (Inert,), {})
        dtype = _STORAGES.get(reference[1].__name__.removesuffix("Storage"), "uint8")
        self.storages[str(reference[2])] = dtype, reference[4] * stored_dtype(dtype).itemsize
        return str(reference[2])

    def _tensor(self, key: str, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
        dtype, stored = self.storages[key]
        if len(rest) > 2 and isinstance(rest[2], type):
            dtype = rest[2].__name__ if rest[2].__name__.startswith("uint") else "float8"
        item, shape = stored_dtype(dtype).itemsize, tuple(shape)
        last = offset + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        if all(shape) and (min((offset, *shape, *strides)) < 0 or (last + 1) * item > stored):
            # FSDP frees a storage and keeps its shape.
            shape = (0,)

        def raw() -> Array:
            data = self._bytes_of(key)
            return np.ndarray(shape, stored_dtype(dtype), data.data, offset * item, [each * item for each in strides])

        return Tensor(shape, dtype, raw, (self._owner, key, offset, shape))


def _subclass(tensor: Any, state: Any) -> Any:
    """A DTensor holds its shard in its state."""
    parts = state if isinstance(state, tuple) else [state]
    return next((part["_local_tensor"] for part in parts if isinstance(part, dict) and "_local_tensor" in part), tensor)


def read_torch_file(path: Path) -> Any:
    places: dict[str, tuple[int, int]] = {}

    def bytes_of(key: str) -> Array:
        return np.memmap(path, np.uint8, "r", places[key][0], (places[key][1],))

    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            loaded, storages = (_read_zip if is_zip else _read_legacy)(
                file, places, lambda f: _Reader(f, bytes_of, path)
            )
        size = path.stat().st_size
        for key, (_, needed) in storages.items():
            if key not in places or places[key][1] < needed or places[key][0] + needed > size:
                raise ValueError("some of its tensors' data is missing")
    except Exception as error:
        raise Damaged(f"is damaged or cut short ({path.name}: {error or type(error).__name__})") from None
    return loaded


Opener = Callable[[IO[bytes]], _Reader]


def _read_zip(file: IO[bytes], places: dict[str, tuple[int, int]], opener: Opener) -> tuple[Any, dict[str, Any]]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.filename.split("/")[-2:-1] == ["data"]:
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it was compressed after torch wrote it")
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                places[entry.filename.rpartition("/")[2]] = start, entry.file_size
        name = min((name for name in archive.namelist() if name.endswith("data.pkl")), key=len)
        with archive.open(name) as pickled:
            reader = opener(pickled)
            return reader.load(), reader.storages


def _read_legacy(file: IO[bytes], places: dict[str, tuple[int, int]], opener: Opener) -> tuple[Any, dict[str, Any]]:
    if (first := opener(file).load()) != _LEGACY_MAGIC:
        return first, {}
    opener(file).load()
    opener(file).load()
    reader = opener(file)
    loaded = reader.load()
    keys, position = opener(file).load(), file.tell()
    for key in keys:
        places[key] = position + 8, reader.storages[key][1]
        position += 8 + places[key][1]
    return loaded, reader.storages


def tensors_in(value: Any) -> dict[str, Tensor]:
    """By dotted path."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def walk(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, Tensor):
            found[".".join(path)] = value
        elif isinstance(value, dict | list | tuple | Inert) and id(value) not in seen and len(path) < _MAX_DEPTH:
            seen.add(id(value))
            if isinstance(value, Inert):
                walk(value.state, path)
                walk(value.arguments, path)
                return
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                walk(each, path if key in ("_modules", "_parameters", "_buffers") else (*path, str(key)))

    walk(value, ())
    return found
