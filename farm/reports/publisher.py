"""Keeps a run's reports and displays up to date while it goes, and writes their final versions."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from farm.model.paths import RunFolder
from farm.model.plan import Plan
from farm.model.result import RunResult
from farm.reports.html import write_report
from farm.reports.junit import write_junit
from farm.reports.observer import Observer
from farm.reports.status_history import StatusHistory, read_status_history
from farm.reports.wandb import WandbUploads
from farm.reports.webhook import notify
from farm.util.disks import describe_error
from farm.util.errors import FarmError

if TYPE_CHECKING:
    from farm.history.store import History

_REFRESH_SECONDS = 0.25
# A large report must not keep the driver busy, so the pause after writing a file is this many times what it took.
_PAUSE_FACTOR = 30


class _Rewriter(Observer):
    def __init__(self, write: Callable[[], None], seconds: float) -> None:
        self._write, self._seconds = write, seconds
        self._due = time.monotonic() + seconds

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            # An error here is left for the final write to report.
            with suppress(OSError):
                self._write()
            self._due = time.monotonic() + max(self._seconds, _PAUSE_FACTOR * (time.thread_time() - began))


class Publisher:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        result: RunResult,
        history: History | None,
        display: Callable[[RunResult, RunFolder], Observer],
    ) -> None:
        self._plan, self._folder, self._result = plan, folder, result
        self._status_history = read_status_history(history, result.suite) if history else StatusHistory()
        result.notices += self._status_history.notices
        self._services: list[Observer] = [display(result, folder)]
        if plan.wandb:
            self._services.append(WandbUploads(plan.wandb, result, folder))
        self.observers = [*self._services, _Rewriter(self._write_result, 0.5), _Rewriter(self._write_report, 3)]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_refreshing, daemon=True)

    def __enter__(self) -> Publisher:
        try:
            self._write_result()
        except OSError as error:
            raise self._cannot_write(error) from None
        self._thread.start()
        return self

    def _cannot_write(self, error: OSError) -> FarmError:
        cause = describe_error(error, {"the run folder": self._folder.path})
        return FarmError(f"the reports in {self._folder.path} could not be written: {cause}")

    def _write_result(self) -> None:
        self._result.update_job_statuses()
        # If the driver is killed, the file that it leaves must not say `passed`.
        self._folder.write_result(replace(self._result, status="running"))

    def _write_report(self) -> None:
        write_report(self._folder, replace(self._result, status="running"), self._status_history)

    def _keep_refreshing(self) -> None:
        while not self._done.wait(_REFRESH_SECONDS):
            for observer in self.observers:
                observer.refresh()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        self._thread.join()
        result, folder = self._result, self._folder
        failure = None
        with suppress(OSError):
            folder.write_result(result)
        for observer in self._services:
            observer.close()
        if self._plan.webhook and (problem := notify(self._plan.webhook, result, self._status_history)):
            result.notices.append(problem)
        try:
            folder.write_result(result)
            write_junit(folder, result)
            write_report(folder, result, self._status_history)
        except OSError as error:
            failure = self._cannot_write(error)
        if kind is None:
            for observer in self._services:
                observer.published()
            if failure:
                raise failure
