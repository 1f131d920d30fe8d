"""Moves a folder's files between nodes as tar archives, and puts a folder back as it was."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from farm.runner.messages import Listing

SUBFOLDER = (-1, 0)


def list_folder(folder: Path, enter: Callable[[Path], bool] = lambda subfolder: True) -> Listing:
    listing = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if enter(Path(parent, name))]
        for name in (*folders, *files):
            try:
                status = os.lstat(path := os.path.join(parent, name))
            except OSError:
                continue
            is_folder = stat.S_ISDIR(status.st_mode)
            listing[os.path.relpath(path, folder)] = SUBFOLDER if is_folder else (status.st_size, status.st_mtime_ns)
    return listing


def changed_since(folder: Path, before: Listing) -> list[str]:
    return [name for name, entry in list_folder(folder).items() if before.get(name) != entry]


def roll_back(folder: Path, before: Listing) -> bool:
    """Removes what was added. False if what was there has changed, too."""
    now = list_folder(folder)
    if any(now.get(name) != entry for name, entry in before.items()):
        return False
    for name in sorted(now.keys() - before.keys(), reverse=True):
        _remove(folder / name)
    return True


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def pack(folder: Path, names: Iterable[str], file: IO[bytes]) -> None:
    def relocatable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.issym() and Path(entry.linkname).is_relative_to(folder):
            entry.linkname = os.path.relpath(entry.linkname, (folder / entry.name).parent)
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=file, mode="w|") as archive:
        for name in sorted(names):
            archive.add(folder / name, name, recursive=False, filter=relocatable)


def unpack(file: IO[bytes], folder: Path, keep: Iterable[str] = ()) -> None:
    """Files in `keep` stay as they are."""
    kept = set(keep)
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=file, mode="r|") as archive:
        for entry in archive:
            if entry.name not in kept:
                target = folder / entry.name
                if target.is_symlink() and target.parent.resolve().is_relative_to(folder.resolve()):
                    target.unlink()
                archive.extract(entry, folder, filter="tar")
