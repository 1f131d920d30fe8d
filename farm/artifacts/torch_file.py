"""Reads what `torch.save` wrote, without torch and without running anything that its pickle names."""

from __future__ import annotations

import io
import pickle
import re
import struct
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from farm.artifacts import float8
from farm.artifacts.file_part import FilePart
from farm.artifacts.tensors import Array, Damaged, Place, Tensor, cut_short, stored_dtype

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
_NEWER_DTYPES = ("uint16", "uint32", "uint64", *float8.FORMATS)
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_DEPTH = 40


class UnknownLayout(Damaged):
    """The farm cannot read the tensors of this file, which torch itself may well be able to load."""


class Placeholder:
    """Replaces every class and function that a pickle names. It stores what it is given, and runs nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Placeholder:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state = self.state if isinstance(self.state, dict) else {}
        self.state[key] = value

    def __call__(self, *arguments: Any) -> Placeholder:
        return Placeholder(*arguments)

    def append(self, item: Any) -> None:
        self.arguments += (item,)


class _OrderedDict(dict[Any, Any]):
    """Replaces OrderedDict. Unlike a plain dict, it accepts the attributes that torch sets on a state dict."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self.storages: dict[str, tuple[str, int]] = {}
        """The dtype and the size in bytes of each storage that the pickle refers to."""
        self.locations: dict[str, tuple[int, int]] = {}
        """The offset and the size in bytes of each storage in the file."""

    def find_class(self, module: str, name: str) -> Any:
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            # The lambda keeps the pickle from reaching this object through a bound method.
            return lambda *arguments: self._tensor(*arguments)
        if name.startswith("_rebuild_parameter"):
            return lambda data, *_: data
        if name.startswith("_rebuild_from_type"):
            return lambda rebuild, kind, arguments, state: _subclass(rebuild(*arguments), state)
        if (module, name) == ("torch", "Size"):
            return tuple
        if name == "getattr":
            # This is how a pickle names a class that is defined inside another.
            return lambda _, inner: type(inner, (Placeholder,), {})
        return _OrderedDict if name == "OrderedDict" else type(name, (Placeholder,), {})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return type("Class", (Placeholder,), {})
        dtype = _STORAGES.get(reference[1].__name__.removesuffix("Storage"), "uint8")
        self.storages[str(reference[2])] = dtype, reference[4] * stored_dtype(dtype).itemsize
        return str(reference[2])

    def _tensor(self, key: str, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
        dtype, stored = self.storages[key]
        if len(rest) > 2 and isinstance(rest[2], type):
            # The rest are packed, as 4-bit floats are, and are read as bytes.
            dtype = rest[2].__name__ if rest[2].__name__ in _NEWER_DTYPES else "uint8"
        item, shape = stored_dtype(dtype).itemsize, tuple(shape)
        last = offset + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        if all(shape) and (min((offset, *shape, *strides)) < 0 or (last + 1) * item > stored):
            # FSDP frees a storage and keeps its shape.
            shape = (0,)

        def raw() -> Array:
            start, size = self.locations[key]
            data = np.memmap(self._path, np.uint8, "r", start, (size,))
            return np.ndarray(shape, stored_dtype(dtype), data.data, offset * item, [each * item for each in strides])

        return Tensor(shape, dtype, raw, (self._path, key, offset, shape))


def _subclass(tensor: Any, state: Any) -> Any:
    """A wrapper, such as a DTensor or a quantized weight, holds its values in its state."""
    if not isinstance(tensor, Placeholder):
        return tensor
    attributes = _attributes(state)
    with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
        shape = tuple(tensor.arguments[2])
        if "_local_tensor" in attributes:
            return replace(attributes["_local_tensor"], place=Place(shape, _mesh_position(shape, attributes["_spec"])))
        if type(state[1]).__name__ == "ShardedTensorMetadata" and len(state[0]) < 2:
            if not state[0]:
                return replace(Tensor.of(np.empty(0)), place=Place(shape, ()))
            shard = _attributes(state[0][0].state)
            return replace(
                shard["tensor"], place=Place(shape, tuple(_attributes(shard["metadata"].state)["shard_offsets"]))
            )
    tensor.state = attributes or state
    return attributes.get("_local_tensor", tensor)


def _attributes(state: Any) -> dict[str, Any]:
    """An object with slots has a pair of dicts as its state."""
    parts = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def _mesh_position(shape: tuple[int, ...], spec: Any) -> tuple[tuple[int, ...], ...]:
    pairs = zip(spec.state["placements"], spec.state["mesh"].state["_coordinate_on_dim"], strict=True)
    # FSDP makes its strided split within the pieces that tensor parallelism has made.
    splits = sorted((pair for pair in pairs if "dim" in (pair[0].state or ())), key=_is_strided)
    return tuple(
        tuple(at for split, at in splits if split.state["dim"] % len(shape) == axis) for axis in range(len(shape))
    )


def _is_strided(split: tuple[Placeholder, int]) -> bool:
    return "split_factor" in split[0].state


def is_torch_file(path: Path, head: bytes) -> bool:
    if not head.startswith(b"PK\x03\x04"):
        return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:32]
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return any(re.fullmatch(r"[^/]*/data\.pkl", name) for name in names) and any("/version" in name for name in names)


def read_torch_file(path: Path, offset: int = 0, length: int | None = None) -> Any:
    """Returns the saved object, with a `Tensor` for each tensor and a `Placeholder` for each instance of a class.

    `offset` and `length` pick out one of several saves that follow each other in the file.
    """
    try:
        length = path.stat().st_size - offset if length is None else length
        with path.open("rb", buffering=0) as whole, io.BufferedReader(FilePart(whole, offset, length)) as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            saved, reader = _read_zip(file, path) if is_zip else _read_legacy(file, path)
        for key, (_, needed) in reader.storages.items():
            start, size = reader.locations.get(key, (0, -1))
            if size < needed or start + needed > length:
                raise cut_short(path, "some of its tensors' data is missing")
            reader.locations[key] = offset + start, size
    except (Damaged, FileNotFoundError, PermissionError):
        raise
    except (zipfile.BadZipFile, EOFError, pickle.UnpicklingError):
        raise cut_short(path, "it ends early or fails its checksum") from None
    except Exception:
        raise UnknownLayout(f"is not laid out as the torch files that the farm can read ({path.name})") from None
    return saved


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, _Unpickler]:
    with zipfile.ZipFile(file) as archive:
        name = min((name for name in archive.namelist() if name.endswith("data.pkl")), key=len)
        with archive.open(name) as pickled:
            reader = _Unpickler(pickled, path)
            saved = reader.load()
        for entry in archive.infolist():
            if entry.filename.split("/")[-2:-1] == ["data"]:
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise UnknownLayout(f"was compressed after torch wrote it ({path.name})")
                # The data follows a 30-byte header, which ends with the lengths of the two fields in between.
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                reader.locations[entry.filename.rpartition("/")[2]] = start, entry.file_size
    return saved, reader


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, _Unpickler]:
    """The old format has five pickles before the storages: a magic number, two headers, the object and its keys."""
    if (first := _Unpickler(file, path).load()) != _LEGACY_MAGIC:
        return first, _Unpickler(file, path)
    _Unpickler(file, path).load()
    _Unpickler(file, path).load()
    reader = _Unpickler(file, path)
    saved = reader.load()
    keys, position = _Unpickler(file, path).load(), file.tell()
    for key in keys:
        size = reader.storages[key][1]
        reader.locations[key] = position + 8, size
        position += 8 + size
    return saved, reader


def tensors_in(value: Any) -> dict[str, Tensor]:
    """Returns every tensor nested in `value`, by its dotted path."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()

    def walk(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, Tensor):
            found[".".join(path)] = value
        elif isinstance(value, dict | list | tuple | Placeholder) and id(value) not in seen and len(path) < _MAX_DEPTH:
            seen.add(id(value))
            if isinstance(value, Placeholder):
                walk(value.state, path)
                walk(value.arguments, path)
                return
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                walk(each, path if key in ("_modules", "_parameters", "_buffers") else (*path, str(key)))

    walk(value, ())
    return found
