"""Finds out whether a disk is full, and says which one it is."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

Folders = Mapping[str, Path]
"""Folders by what a message calls them, such as `job.dir`. They need not exist yet."""
TEMPORARY = "the temporary folder"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_TRIAL_BYTES = 64 << 10
_RESERVED_FILES, _RESERVED_BYTES = 4, 2 << 20


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.isdir(each))


def name_disk(role: str, path: Path) -> str:
    folder = _nearest_folder(path).resolve()
    mount = next(each for each in (folder, *folder.parents) if os.path.ismount(each))
    return f"the disk at {mount}, which holds {role}"


def free_bytes(path: Path) -> float:
    """The room on the path's disk, which is none without a free inode. A disk that is not for writing has no limit."""
    with suppress(OSError):
        disk = os.statvfs(_nearest_folder(path))
        if disk.f_blocks and not disk.f_flag & os.ST_RDONLY:
            return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize
    return float("inf")


def full_disk(folders: Folders, files: int = 1) -> str:
    """Describes the first of the folders' disks that is full, or returns an empty string.

    Small files are made on each, because a disk's own figures show neither quotas nor root's reserve.
    """
    for role, path in folders.items():
        folder = _nearest_folder(path)
        with ExitStack() as trials:
            try:
                for _ in range(files):
                    file = trials.enter_context(tempfile.TemporaryFile(dir=folder))
                    os.posix_fallocate(file.fileno(), 0, _TRIAL_BYTES)
            except OSError as error:
                if error.errno in NO_ROOM:
                    disk = os.statvfs(folder)
                    lack = "no inodes are left" if disk.f_files and not disk.f_favail else "no space is left"
                    lack = "the quota is used up" if error.errno == errno.EDQUOT else lack
                    return f"the disk is full: {lack} on {name_disk(role, folder)}"
    return ""


def likeliest_full_disk(folders: Folders) -> str:
    """For a write that is known to have lacked room. Its file may have been removed, so no disk need be full now."""
    role = min(folders, key=lambda each: free_bytes(folders[each]))
    guess = f"the disk is full: a write did not fit, most likely on {name_disk(role, folders[role])}"
    return full_disk(folders) or guess


def describe_error(error: Exception, folders: Folders) -> str:
    """The error's message or, if a write failed for lack of room, which disk is full."""
    if not isinstance(error, OSError) or error.errno not in NO_ROOM:
        return str(error)
    if not isinstance(error.filename, str | Path):
        return likeliest_full_disk(folders)
    return full_disk(folders) or likeliest_full_disk({str(error.filename): Path(error.filename)})


@contextmanager
def reserved_room(folder: Path) -> Iterator[None]:
    """Holds a little space and a few inodes until the block ends, for what must be written after it."""
    size = int(min(_RESERVED_BYTES, free_bytes(folder) / 4)) // _RESERVED_FILES
    with ExitStack() as files:
        with suppress(OSError):
            for _ in range(_RESERVED_FILES):
                os.posix_fallocate(files.enter_context(tempfile.TemporaryFile(dir=folder)).fileno(), 0, size)
        yield
