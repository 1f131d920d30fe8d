"""Chooses the old runs that nothing needs any more, and removes their folders. It never opens the history."""

import os
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR

import psutil

from farm.driver.options import Options
from farm.driver.past_runs import PastRun, past_runs, statuses_under
from farm.model.paths import RunFolder, farm_home
from farm.model.plan import Plan, Retention
from farm.util.text import decode_text, plural, show_bytes

# A job that its suite has not run for this long has been renamed or dropped.
_RETIRED_SECONDS = 30 * 86400
_WORD = re.compile(r"""[^\s'",=:;()\[\]{}\x00]+""")


@dataclass
class Pruned:
    removed: list[tuple[PastRun, int]] = field(default_factory=list)
    """Each run with the bytes that it freed, oldest first."""
    spared: list[tuple[PastRun, str]] = field(default_factory=list)
    """The runs that were due to go, each with the reason why it stays."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def total(self, dry_run: bool = False) -> str:
        runs, size = plural(len(self.removed), "run"), show_bytes(sum(size for _, size in self.removed))
        return f"would remove {runs} and free {size}" if dry_run else f"removed {runs} and freed {size}"


def prune(retention: Retention, plan: Plan | None = None, history: str | None = None, dry_run: bool = False) -> Pruned:
    """With a plan, only the runs of its suite are removed."""
    home, done = Path(os.path.realpath(farm_home())), Pruned()
    links = [each for each in (home / "runs", home / "jobs") if each.is_symlink()]
    done.notes = [f"{each} is a link, so nothing in it is removed; set FARM_HOME to use another disk" for each in links]
    runs = past_runs(home)
    suites: dict[str | None, list[PastRun]] = defaultdict(list)
    for run in runs:
        suites[run.suite].append(run)
    due = {
        run.id
        for name, own in suites.items()
        for run in own[retention.keep or 0 :]
        if (plan is None or name == plan.name) and time.time() - run.ended >= (retention.older_than or 0)
    }
    reasons = {run.id: why for run in runs if run.id in due and (why := run.why_in_use())}
    for own in suites.values():
        for name, why in _needed_runs(own):
            reasons.setdefault(name, why)
    needed = dict(_needed_paths(runs, plan, history))
    for run in runs:
        if run.id not in due or run.id in reasons:
            needed.setdefault(run.folder.path, f"it holds the folder of run {run.id}")
            for job in run.result.jobs if run.result else ():
                reasons.setdefault(job.kept_from or "", f"run {run.id} kept jobs from it, under --rerun-failed")
    holders = {parent: why for path, why in needed.items() for parent in (path, *path.parents)}
    for run in (each for each in reversed(runs) if each.id in due):
        held = next((holders[path] for path in run.paths if path in holders), "")
        # Removing takes time, in which a new run may have been given this folder.
        if why := reasons.get(run.id) or held or run.why_in_use():
            done.spared.append((run, why))
        else:
            _remove_run(run, done, dry_run)
    return done


def prune_after_run(plan: Plan, options: Options) -> None:
    """Applies the suite's `prune` key. Whatever goes wrong here leaves the run's verdict as it is."""
    if not plan.prune or options.interruption.reason:
        return
    try:
        done = prune(plan.prune, plan, options.history)
    except OSError as error:
        done = Pruned(problems=[str(error)])
    for line in (*done.notes, *done.problems, *([done.total()] if done.removed else [])):
        options.say(f"prune: {line}")


def _needed_runs(runs: list[PastRun]) -> Iterator[tuple[str, str]]:
    """The ids that one suite still needs, each with the reason. Its runs come newest first."""
    yield runs[0].id, "it is the latest run of its suite"
    seen, passed = set(), set()
    for run in runs:
        for job, stage in run.result.all_stages() if run.result else ():
            # A pull request's run is no part of the history, so it cannot stand in for one that is.
            key, label = (bool(run.result and run.result.recorded), job.name, stage.name), f"{job.name} / {stage.name}"
            if key not in seen and runs[0].started - run.started > _RETIRED_SECONDS:
                continue
            if key not in passed and stage.status == "passed" and not (stage.flaky or stage.untrusted):
                passed.add(key)
                yield run.id, f"it is the last good run of {label}"
            if key not in seen and stage.status not in ("pending", "running"):
                seen.add(key)
                yield run.id, f"it is the latest run of {label}"
                if stage.last_good_run:
                    yield stage.last_good_run, f"it is the last good run of {label}"


def _needed_paths(runs: list[PastRun], plan: Plan | None, history: str | None) -> Iterator[tuple[Path, str]]:
    """Paths that must stay although they may lie in a run's folders, each with the reason."""
    for mount in psutil.disk_partitions(all=True):
        yield Path(mount.mountpoint), f"something is mounted at {mount.mountpoint}"
    for where in filter(None, (history, os.environ.get("FARM_HISTORY"), str(farm_home() / "history.db"))):
        database = os.path.expanduser(re.sub(r"^sqlite[+\w]*:///", "", where))
        yield Path(os.path.realpath(database)), "it holds the history"
    yield Path.cwd(), "it holds the current folder"
    written = {run.result.suite_path for run in runs if run.result and run.result.suite_path}
    # A suite's path is stored from where the run began, which is usually the folder that holds the farm's home.
    files = {folder / path for path in written for folder in (Path.cwd(), farm_home().parent)}
    for file in sorted(files | ({plan.path} if plan and plan.path else set())):
        # A check's reference or a command's first weights may be an earlier run's file, or a link to one.
        with suppress(OSError):
            for word in set(_WORD.findall(decode_text(file.read_bytes()))):
                yield Path(os.path.realpath(file.parent / os.path.expanduser(word))), f"{file.name} names a file of it"


def _remove_run(run: PastRun, done: Pruned, dry_run: bool) -> None:
    size = _size(run.paths)
    try:
        for path in () if dry_run else run.paths:
            _remove(path)
    except OSError as error:
        done.problems.append(f"could not remove all of run {run.id}: {error.strerror or error}, in {path}")
    else:
        done.removed.append((run, size))


def _size(paths: list[Path]) -> int:
    """A file that has another name elsewhere frees nothing."""
    names: Counter[tuple[int, int]] = Counter()
    size = 0
    for status in (each for path in paths for each in statuses_under(path)):
        names[status.st_dev, status.st_ino] += 1
        if S_ISDIR(status.st_mode) or names[status.st_dev, status.st_ino] == status.st_nlink:
            size += status.st_blocks * 512
    return size


def _remove(path: Path) -> None:
    # Another prune may be removing the same files.
    with suppress(FileNotFoundError):
        if not S_ISDIR(path.lstat().st_mode):
            path.unlink()
            return
        # result.json goes last, so that a folder which is partly removed still says whose it is.
        for each in sorted(path.iterdir(), key=lambda each: each == RunFolder(path).result):
            shutil.rmtree(each) if S_ISDIR(each.lstat().st_mode) else each.unlink()
        path.rmdir()
