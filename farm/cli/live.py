"""What the terminal shows while a run goes: a table, plain lines, or the command's own output."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from farm.model.paths import RunFolder
from farm.model.result import RunResult, StageResult
from farm.reports.observer import Observer
from farm.reports.terminal import STYLES, headline, progress, sparkline
from farm.util.excerpts import printable

_URGENCY = ("regressed", "crashed", "error", "running", "pending", "cancelled", "skipped", "passed")
_HEARTBEAT_SECONDS = 60


def choose_display(result: RunResult, folder: RunFolder, echo: bool) -> Observer:
    if echo:
        return Echo(result, folder)
    return Table(result) if sys.stdout.isatty() else Lines(result)


def say(text: str) -> None:
    # A closed pipe must not end the sweep.
    with suppress(OSError):
        print(printable(text).replace("\n", " "), flush=True)


class Lines(Observer):
    def __init__(self, result: RunResult) -> None:
        self._result = result
        self._said: dict[int, tuple[str, str]] = {}
        self._heartbeat = time.monotonic()
        say(f"run {result.run}: {len(result.jobs)} of {result.suite}'s jobs")
        for notice in result.notices:
            say(f"note: {notice}")

    def changed(self, job: str, stage: StageResult) -> None:
        nodes = stage.attempt_log[-1].nodes if stage.attempt_log else []
        ordinary_wait = stage.reason.startswith("waiting for") and "others" not in stage.reason
        if ordinary_wait or (stage.status == "running" and not nodes):
            return
        if self._said.get(id(stage)) != (stage.status, stage.reason):
            self._said[id(stage)] = stage.status, stage.reason
            where = f" on {', '.join(nodes)}" if stage.status == "running" else ""
            finding = f": {stage.findings[0].message}" if stage.findings and stage.status != "pending" else ""
            say(f"[{time.time() - self._result.started:6.1f} s] {headline(job, stage)}{where}{finding}")

    def refresh(self) -> None:
        if time.monotonic() - self._heartbeat > _HEARTBEAT_SECONDS:
            self._heartbeat = time.monotonic()
            for job in self._result.jobs:
                for stage in job.stages:
                    if stage.status == "running":
                        say(f"[{time.time() - self._result.started:6.1f} s] {headline(job.name, stage)}")


class Table(Observer):
    def __init__(self, result: RunResult) -> None:
        from rich.console import Console
        from rich.live import Live

        self._result = result
        self._live = Live(
            console=Console(markup=False, emoji=False, highlight=False), auto_refresh=False, transient=True
        )
        for notice in result.notices:
            say(f"note: {notice}")
        self._live.start()

    def refresh(self) -> None:
        from rich.table import Table as RichTable
        from rich.text import Text

        rows = [(job.name, stage) for job in self._result.jobs for stage in job.stages]
        room = max(self._live.console.height - 5, 3)
        table = RichTable(box=None, caption=f"and {len(rows) - room} more stages" if len(rows) > room else None)
        for title in ("job", "stage", "node", "progress", "loss", "verdict"):
            table.add_column(title, no_wrap=title != "verdict", max_width=None if title == "verdict" else 32)
        if len(rows) > room:
            rows = sorted(rows, key=lambda row: _URGENCY.index(row[1].status))[:room]
        for job, stage in rows:
            nodes = ", ".join(stage.attempt_log[-1].nodes) if stage.attempt_log else ""
            remark = stage.findings[0].message if stage.findings else stage.reason
            cells = (job, stage.name, nodes, progress(stage), sparkline(stage.sketch))
            verdict = Text(
                printable(f"{stage.status} {remark}"), STYLES[stage.status], no_wrap=True, overflow="ellipsis"
            )
            table.add_row(*(Text(printable(cell)) for cell in cells), verdict)
        self._live.update(table, refresh=True)

    def close(self) -> None:
        self._live.stop()


class Echo(Observer):
    """The first stage's log, as it grows."""

    def __init__(self, result: RunResult, folder: RunFolder) -> None:
        job = result.jobs[0]
        self._log, self._offset = folder.stage(job.name, job.stages[0].name).log(), 0

    def changed(self, job: str, stage: StageResult) -> None:
        if stage.status == "pending" and stage.attempts:
            self._offset = 0

    def refresh(self) -> None:
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(self._offset)
            while chunk := file.read(1 << 20):
                self._offset += len(chunk)
                sys.stdout.buffer.write(chunk)
            sys.stdout.flush()

    def close(self) -> None:
        self.refresh()
