"""Moves a folder's files between nodes as tar archives, and restores a folder after a failed attempt."""

import os
import stat
import tarfile
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from farm.runner.messages import Listing

SUBFOLDER = (-1, 0)


def list_folder(folder: Path, enter: Callable[[Path], bool] = lambda subfolder: True) -> Listing:
    listing = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if enter(Path(parent, name))]
        for name in (*folders, *files):
            with suppress(OSError):
                status = os.lstat(path := os.path.join(parent, name))
                entry = SUBFOLDER if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)
                listing[os.path.relpath(path, folder)] = entry
    return listing


def changed_since(folder: Path, before: Listing) -> list[str]:
    return [name for name, entry in list_folder(folder).items() if before.get(name) != entry]


def roll_back(folder: Path, before: Listing) -> bool:
    """Removes the files that were added. Returns False, and removes nothing, if an older file has changed."""
    now = list_folder(folder)
    if any(now.get(name) != entry for name, entry in before.items()):
        return False
    for name in sorted(now.keys() - before.keys(), reverse=True):
        (os.rmdir if now[name] == SUBFOLDER else os.unlink)(folder / name)
    return True


def pack(folder: Path, names: Iterable[str], file: IO[bytes]) -> None:
    def relocatable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.issym() and Path(entry.linkname).is_relative_to(folder):
            entry.linkname = os.path.relpath(entry.linkname, (folder / entry.name).parent)
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=file, mode="w|") as archive:
        for name in sorted(names):
            archive.add(folder / name, name, recursive=False, filter=relocatable)


def unpack(file: IO[bytes], folder: Path, keep: Container[str] = ()) -> None:
    """Extracts an archive into the folder, except for the files named in `keep`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=file, mode="r|") as archive:
        for entry in archive:
            if entry.name not in keep:
                target = folder / entry.name
                if target.is_symlink() and target.parent.resolve().is_relative_to(folder.resolve()):
                    target.unlink()
                archive.extract(entry, folder, filter="tar")
