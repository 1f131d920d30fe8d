"""Watches the disks that a stage writes to."""

import re
from pathlib import Path

from farm.util.disks import TEMPORARY, Folders, free_bytes, full_disk, likeliest_full_disk, name_disk

_LOW_BYTES = 1 << 20
_PATH = re.compile(r"""(?<![\w.])/[^\s'":]{1,250}""")


class DiskWatch:
    def __init__(self, folders: Folders, cwd: Path) -> None:
        self.folders = dict(folders)
        self._others = {"the working folder": cwd, "shared memory": Path("/dev/shm")}
        """Most stages write nothing here, so these disks matter only after a crash."""
        self.was_full = ""
        """Describes the first disk that was found full. It stays set, since a write may have been lost meanwhile."""

    def glance(self) -> None:
        """Cheap enough for every second, but blind to most quotas."""
        low = {role: path for role, path in self.folders.items() if free_bytes(path) < _LOW_BYTES}
        self.was_full = self.was_full or full_disk(low)

    def check(self) -> str:
        self.was_full = self.was_full or full_disk(self.folders)
        return self.was_full

    def note_lost_report(self) -> None:
        lost = f"the disk is full: the job's metrics did not fit on {name_disk(TEMPORARY, self.folders[TEMPORARY])}"
        self.was_full = self.was_full or lost

    def after_crash(self, error: str, lacked_room: bool) -> str:
        """Describes the full disk that the error may be about. If it `lacked_room`, some disk is always named."""
        named = {path: Path(path) for path in _PATH.findall(error)[-1:]} if lacked_room else {}
        everything = self.folders | self._others
        found = self.was_full or full_disk(everything)
        return found or (likeliest_full_disk(named or everything) if lacked_room else "")
