"""Ends a run whose driver has died, in its folder and in the history.

The driver's janitor runs this module at once. If the janitor died too, the next command that reads the run does it.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from farm.driver.folder_lock import has_driver, without_driver
from farm.history import open_history
from farm.model.paths import RunFolder
from farm.model.result import RunResult
from farm.reports.html import write_report
from farm.reports.junit import write_junit
from farm.reports.status_history import StatusHistory, read_status_history
from farm.util.cleanup import run_if_killed
from farm.util.errors import FarmError
from farm.util.log_file import FORMATTER

if TYPE_CHECKING:
    from farm.history.store import History

DRIVER_DIED = "its driver died"
_HEARTBEAT_SECONDS = 600


def ended_if_killed(folder: RunFolder, history: "History | None") -> AbstractContextManager[None]:
    # The URL may hold a password, so it is kept off the command line.
    env = dict(os.environ) | ({"FARM_HISTORY": history.url} if history else {})
    return run_if_killed([sys.executable, "-m", __name__, str(folder.path)], env)


@contextmanager
def heartbeat(history: "History", run: str) -> Iterator[None]:
    """Shows the other users of a shared history that the run is alive."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with suppress(FarmError):
                history.keep_alive(run)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_unfinished(result: RunResult) -> bool:
    return result.ended is None or result.status == "running"


def mark_dead(result: RunResult, last_seen: float) -> None:
    """Verdicts that were reached stand, but the run as a whole cannot have passed."""
    result.ended = max(last_seen, result.started)
    result.close_unfinished("error", DRIVER_DIED, at=result.ended)
    result.update_status()
    result.status = "error" if result.status == "passed" else result.status
    result.notices.append(f"the run did not finish: {DRIVER_DIED}")


def end_dead_run(folder: RunFolder, where: str | None = None, rewrite: bool = False) -> None:
    """Does nothing unless the driver is known to be dead. With `rewrite`, a finished run's reports are written too."""
    with suppress(FarmError, OSError), without_driver(folder) as dead, ExitStack() as stack:
        if not dead or not (is_unfinished(result := folder.read_result()) or rewrite):
            return
        history, earlier = None, StatusHistory()
        # A history that cannot be reached must not keep the folder unfinished, nor a full disk the history.
        with suppress(FarmError):
            history = stack.enter_context(open_history(where)) if result.recorded else None
            if history:
                earlier = read_status_history(history, result.suite, before=result.started)
                _adopt_stored_verdicts(result, history)
        if died := is_unfinished(result):
            mark_dead(result, folder.result.stat().st_mtime)
        with suppress(FarmError):
            if history:
                history.finish_run(result)
        for name in (folder.result, folder.report, folder.junit):
            for half_written in folder.path.glob(f".{name.name}.????????"):
                half_written.unlink()
        write_junit(folder, result)
        write_report(folder, result, earlier)
        if died:
            _log(folder, f"run {result.run} ends: {result.status}, because {DRIVER_DIED}")
        # This comes last, so that whoever sees the final result also finds everything else.
        folder.write_result(result)


def end_dead_runs(history: "History") -> None:
    """Ends each run that the history has as running, and whose folder under the farm's home shows otherwise."""
    running = []
    with suppress(FarmError):
        running = history.running()
    for run in running:
        folder = RunFolder(RunFolder.for_run(run).path.resolve())
        with suppress(FarmError):
            if folder.read_result().run == run:
                end_dead_run(folder, history.url, rewrite=True)


def _adopt_stored_verdicts(result: RunResult, history: "History") -> None:
    """result.json lags a moment behind the history, so a verdict may be stored that the file does not have."""
    stored = history.verdicts(result.run) if is_unfinished(result) else {}
    for job, stage in result.all_stages():
        if stage.status in ("pending", "running") and (job.name, stage.name) in stored:
            stage.status, stage.last_step, stage.findings = stored[job.name, stage.name]
            stage.reason = DRIVER_DIED if stage.status == "error" else ""
            for attempt in stage.attempt_log[-1:]:
                if attempt.ended is None:
                    attempt.status, attempt.ended = stage.status, time.time()


def _log(folder: RunFolder, message: str) -> None:
    # The `farm` logger may be writing to the log of another run in this process.
    record = logging.makeLogRecord({"name": "farm.driver.dead_runs", "msg": message})
    with folder.log.open("a", encoding="utf-8") as file:
        print(FORMATTER.format(record), file=file)


if __name__ == "__main__":
    orphan, deadline = RunFolder(Path(sys.argv[1])), time.monotonic() + 10
    # A dying process may close its janitor's pipe before it lets go of its lock.
    while has_driver(orphan) and time.monotonic() < deadline:
        time.sleep(0.1)
    end_dead_run(orphan, rewrite=True)
