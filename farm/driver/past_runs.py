"""Lists the runs under the farm's home, with the files that are the farm's own, and tells which may still be going."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from farm.driver.dead_runs import is_unfinished
from farm.driver.folder_lock import has_driver, is_drivers_place
from farm.model.paths import RunFolder
from farm.model.result import RunResult
from farm.util.errors import InputError

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_QUIET_DAYS = 7


@dataclass
class PastRun:
    id: str
    entry: Path
    """Its folder under `runs`, or the link there to its --out folder."""
    is_link: bool
    started: float
    ended: float
    suite: str | None = None
    result: RunResult | None = None
    """None if it has none, as when a later run has taken its --out folder."""
    job_folders: list[Path] = field(default_factory=list)
    unreadable: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(os.path.realpath(self.entry)))

    @property
    def paths(self) -> list[Path]:
        """The entry is last, so that a run that is partly removed is found again."""
        return [*self.job_folders, self.entry]

    def why_in_use(self) -> str:
        """Says why the run may not be over. It is empty only if the run certainly is."""
        folder = self.folder
        try:
            if self.unreadable:
                return "its result.json is damaged, or from a newer farm"
            if folder.path.is_dir() and has_driver(folder):
                return "it is in progress"
            if folder.remote.exists() and not folder.fetched.exists():
                return "it was submitted to a cluster, and `farm status` has not fetched its end"
            if folder.awaits_fetch.exists() and not self._is_quiet():
                return "whoever submitted it has not fetched it"
            is_over = not is_unfinished(self.result) if self.result else self.suite is not None
            if not (is_over or (self.result and is_drivers_place(folder)) or self._is_quiet()):
                return f"it has no end on record, and changed in the last {_QUIET_DAYS} days"
        except OSError as error:
            return f"its folder cannot be read ({error.strerror})"
        return ""

    def _is_quiet(self) -> bool:
        """A driver on another machine may hold a lock that is not seen here, so only a long silence shows its end."""
        paths = [*self.paths, *(each for each in (self.folder.result, self.folder.stages) if each.exists())]
        limit = time.time() - _QUIET_DAYS * 86400
        return all(status.st_mtime < limit for path in paths for status in statuses_under(path))


def statuses_under(path: Path) -> Iterator[os.stat_result]:
    """The status of the path and of all that is in it. Links are not followed."""
    with suppress(FileNotFoundError):
        yield path.lstat()
    for parent, folders, files in () if path.is_symlink() else os.walk(path):
        for name in folders + files:
            with suppress(OSError):
                yield os.lstat(os.path.join(parent, name))


def past_runs(home: Path) -> list[PastRun]:
    """Newest first. Whatever is not named like a run is the user's, and so is all that lies behind a link."""
    runs, jobs = ([] if each.is_symlink() else sorted(each.glob("*")) for each in (home / "runs", home / "jobs"))
    found = [run for entry in runs if (run := _read(entry))]
    job_folders = defaultdict(list)
    for path in jobs:
        if match := re.fullmatch(rf"({RUN_ID.pattern})(\.shipped|\.[0-9a-f]{{8}})?", path.name):
            job_folders[match[1]].append(path)
    for run in found:
        run.job_folders = job_folders.pop(run.id, [])
    for run in found:
        # Each trial of a comparison or a bisection has job folders under an id of its own.
        for pattern in ("*/result.json", "*/*/result.json") if run.result else ():
            for file in run.folder.trials.glob(pattern):
                with suppress(InputError):
                    run.job_folders += job_folders.pop(RunFolder(file.parent).read_result().run, [])
    return sorted(found, key=lambda run: (run.started, run.id), reverse=True)


def _read(entry: Path) -> PastRun | None:
    if not RUN_ID.fullmatch(entry.name) or not (entry.is_symlink() or entry.is_dir()):
        return None
    try:
        began = datetime.strptime(f"{entry.name[:15]}Z", "%Y%m%d-%H%M%S%z").timestamp()
    except ValueError:
        return None
    run = PastRun(entry.name, entry, entry.is_symlink(), began, began)
    try:
        result = run.folder.read_result()
    except InputError:
        run.unreadable = os.path.exists(run.folder.result)
        return run
    run.suite = result.suite
    if result.run == run.id or not run.is_link:
        run.result, run.started, run.ended = result, result.started, result.ended or result.started
    return run
