"""Checks zip, tar and compressed files from end to end, and unpacks the members that can be read further.

Stable-Baselines3's .zip, Keras's .keras and NumPy's .npz are all zip files.
"""

import bz2
import gzip
import lzma
import shutil
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from farm.artifacts.contents import MODEL_SUFFIXES, READABLE_SUFFIXES
from farm.artifacts.tensors import Damaged, cut_short
from farm.util.cleanup import temporary_folder

_BLOCK = 1 << 20
_COMPRESSED: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# joblib compresses with bare zlib by default.
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_RAW_SUFFIXES = (".bin", ".dat", ".raw", ".weights")
_BAD_DATA = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)


@dataclass(eq=False)
class Archive:
    """Its unpacked files are removed once nothing refers to it."""

    checked: str
    """What was verified, for the check's note."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The size of every member, by name."""
    unpacked: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        cleanup = ExitStack()
        self._folder = cleanup.enter_context(temporary_folder("farm-checkpoint-"))
        weakref.finalize(self, cleanup.close)

    def create(self, name: str) -> IO[bytes]:
        # Only the last part of the name is used, so a member cannot be written outside the folder.
        path = self.unpacked[name] = self._folder / str(len(self.unpacked)) / (PurePosixPath(name).name or "data")
        path.parent.mkdir(exist_ok=True)
        return path.open("wb")

    def add(self, name: str, member: IO[bytes], size: int) -> None:
        self.sizes[name] = size
        if name.endswith((*READABLE_SUFFIXES, *MODEL_SUFFIXES)):
            with self.create(name) as file:
                shutil.copyfileobj(member, file)
        # A checksum is verified when its member has been read to the end.
        while member.read(_BLOCK):
            pass


def expect_whole_zip(path: Path) -> None:
    """A zip that is cut short may still open, as one of the zips that are stored inside it."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if min((entry.header_offset for entry in archive.infolist()), default=0) == 0:
            return
    raise cut_short(path, "the list of files that ends a zip is missing")


def open_archive(path: Path, head: bytes) -> Archive | None:
    """Returns None if the file is not an archive. `head` is its first 512 bytes."""
    try:
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _open_zip(path)
        if head[257:262] == b"ustar":
            return _open_tar(path)
        if head.startswith(tuple(_COMPRESSED)) or (head.startswith(_ZLIB) and path.suffix not in _RAW_SUFFIXES):
            return _decompress(path, head)
    except _BAD_DATA:
        raise cut_short(path, "the archive ends early or fails its checksum") from None
    return None


def _open_zip(path: Path) -> Archive:
    archive = Archive("the zip's checksums")
    with zipfile.ZipFile(path) as source:
        for entry in (each for each in source.infolist() if not each.is_dir()):
            try:
                with source.open(entry) as member:
                    archive.add(entry.filename, member, entry.file_size)
            except RuntimeError:
                # The member is encrypted, or compressed in a way that zipfile does not know.
                archive.checked, archive.sizes[entry.filename] = "the zip's list of files", entry.file_size
    if "_stable_baselines3_version" in archive.sizes and "policy.pth" not in archive.sizes:
        raise Damaged("lacks policy.pth, which holds a Stable-Baselines3 model's weights")
    return archive


def _open_tar(path: Path) -> Archive:
    archive = Archive("the length of each file in the tar")
    with tarfile.open(path, "r:") as source:
        for entry in source:
            if entry.isfile() and (member := source.extractfile(entry)):
                archive.add(entry.name, member, entry.size)
        if path.stat().st_size < source.offset + 2 * tarfile.BLOCKSIZE:
            raise cut_short(path, "the blocks that end a tar file are missing")
    return archive


def _decompress(path: Path, head: bytes) -> Archive:
    archive = Archive("the compressed data's checksum")
    name = path.stem if path.suffix in (".gz", ".bz2", ".xz", ".z", ".tgz") else path.name
    with archive.create(name) as file:
        if opener := next((opener for magic, opener in _COMPRESSED.items() if head.startswith(magic)), None):
            with opener(path) as source:
                shutil.copyfileobj(source, file)
        else:
            with path.open("rb") as source:
                stream = zlib.decompressobj()
                while block := source.read(_BLOCK >> 4):
                    file.write(stream.decompress(block))
            if not stream.eof:
                raise EOFError
        archive.sizes[name] = file.tell()
    return archive
