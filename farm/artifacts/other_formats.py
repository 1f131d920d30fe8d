"""Checks that a file is whole, for formats whose tensors the farm does not read: HDF5, ONNX, msgpack and pickles."""

import json
import pickletools
import re
from pathlib import Path
from typing import IO

import msgpack

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Damaged, cut_short

_HDF5 = b"\x89HDF\r\n\x1a\n"
_ONNX_GRAPH = 7
_PICKLED_DATA = re.compile(r"GLOBAL|FLOAT|BYTE")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p", ".joblib", ".pt", ".pth", ".ckpt")
# Raw numbers often have a pickle's first two bytes, but not the frame, container, class or string that comes next.
_PICKLE_OPENING = re.compile(
    rb"\x80[\x02-\x05](?:\x95(?:...\0{5}|.{0,7}\Z)|(?:\(|K.|M..|J.{4}|G.{8}){0,9}"
    rb"(?:[]})](?:q\0|\x94[(\x8c])|c[\w.]{3,}(?:\n|\Z)|X..\0\0|\x8a\nl))",
    re.DOTALL,
)
_FORMAT_OF_SUFFIX = {
    ".pt": "torch", ".pth": "torch", ".zip": "zip", ".npz": "zip", ".keras": "Keras", ".h5": "HDF5", ".hdf5": "HDF5",
    ".gguf": "GGUF", ".npy": "NumPy", ".gz": "gzip", ".tgz": "gzip",
}  # fmt: skip


def read_hdf5(path: Path, head: bytes, offset: int = 0) -> Contents | None:
    if not head.startswith(_HDF5):
        return None
    if len(head) < 48:
        raise cut_short(path, "its HDF5 header is incomplete")
    # The header lists three addresses. The first is where the header was written, and the third is the end of the file.
    width, start = (head[13], 24 + 4 * head[8]) if head[8] < 2 else (head[9], 12)
    base, _, end = (int.from_bytes(head[start + n * width :][:width], "little") for n in range(3))
    recorded, size = end - base + offset, path.stat().st_size
    if size < recorded:
        raise cut_short(path, f"it has {size:,} of the {recorded:,} bytes that its HDF5 header records")
    return Contents.unread(path.name, "the length that its HDF5 header records")


def _read_hdf5_after_user_block(path: Path) -> Contents | None:
    """A user block may hold anything, and its length is 512 bytes times a power of two."""
    with path.open("rb") as file:
        for power in range(9, path.stat().st_size.bit_length()):
            file.seek(1 << power)
            if contents := read_hdf5(path, file.read(512), 1 << power):
                return contents
    return None


def read_protobuf(path: Path, head: bytes) -> Contents | None:
    if path.suffix != ".onnx" and path.name != "saved_model.pb":
        return None
    size, fields = path.stat().st_size, set()
    with path.open("rb") as file:
        while file.tell() < size:
            number, wire_type = divmod(_varint(file, path), 8)
            fields.add(number)
            if wire_type == 0:
                _varint(file, path)
                continue
            length = _varint(file, path) if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, size)
            if file.tell() + length > size:
                raise cut_short(path, "one of its records runs past the end of the file")
            file.seek(length, 1)
    if path.suffix == ".onnx" and _ONNX_GRAPH not in fields:
        raise cut_short(path, "it holds no ONNX graph")
    return Contents.unread(path.name, "the length of its records")


def _varint(file: IO[bytes], path: Path) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise cut_short(path, "it ends inside a record")


def read_msgpack(path: Path, head: bytes) -> Contents | None:
    if path.suffix != ".msgpack":
        return None
    try:
        with path.open("rb") as file:
            msgpack.Unpacker(file, max_buffer_size=0).skip()
    except (msgpack.UnpackException, ValueError):
        raise cut_short(path, "its msgpack data does not reach its end") from None
    return Contents.unread(path.name, "the length of its msgpack data")


def read_pickle(path: Path, head: bytes) -> Contents | None:
    """Follows a pickle's instructions to their end, without carrying them out."""
    if not re.match(rb"\x80([\x02-\x05]|\Z)", head):
        return None
    is_certain = path.suffix in _PICKLE_SUFFIXES or path.name.startswith("pytorch_model") or len(head) < 9
    if not is_certain and not _PICKLE_OPENING.match(head):
        return None
    holds_data = False
    with path.open("rb") as file:
        try:
            for instruction, argument, _ in pickletools.genops(file):
                holds_data = holds_data or bool(_PICKLED_DATA.search(instruction.name))
                if isinstance(argument, str) and argument.startswith("joblib.numpy_pickle"):
                    # joblib writes its arrays between the instructions, so they cannot be followed any further.
                    file.seek(-1, 2)
                    if file.read(1) != b".":
                        raise ValueError
                    return Contents.unread(path.name, "its last byte, which ends a joblib file")
        except (ValueError, MemoryError):
            raise cut_short(path, "its pickle does not reach its end") from None
    return Contents.unread(path.name, "that its pickle is complete") if holds_data else Contents()


def read_json(path: Path, head: bytes) -> Contents | None:
    if path.suffix != ".json":
        return None
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return _read_json_lines(path)
    return Contents.unread(path.name, "that its JSON is complete") if saved else Contents()


def _read_json_lines(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            records = sum(bool(json.loads(line)) for line in file if line.strip())
    except (ValueError, RecursionError):
        raise cut_short(path, "it is not valid JSON") from None
    return Contents.unread(path.name, "that each of its JSON lines is complete") if records else Contents()


def read_unknown(path: Path, head: bytes) -> Contents:
    """Takes any file that no other format claims, unless its name or its end shows that it should have been claimed."""
    if head.startswith(b"version https://git-lfs"):
        raise Damaged(f"is a Git LFS pointer ({path.name}), and not the file that it points to")
    # This comes last, since a tar file puts an HDF5 file that it holds at such an offset too.
    if contents := _read_hdf5_after_user_block(path):
        return contents
    if expected := "torch" if path.name.startswith("pytorch_model") else _FORMAT_OF_SUFFIX.get(path.suffix):
        raise cut_short(path, f"it does not begin as {expected} files do")
    with path.open("rb") as file:
        if not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b"")):
            raise cut_short(path, "it holds only zero bytes")
        file.seek(max(path.stat().st_size - 22, 0))
        if file.read(4) == b"PK\x05\x06":
            raise cut_short(path, "it ends as a zip file does, but does not begin as one")
    return Contents.unread(path.name, "that it is not empty, since the farm does not know its format")
