"""What the terminal shows while a run goes: a table, plain lines, or the command's own output."""

import logging
import sys
import time
from contextlib import suppress

from rich.live import Live
from rich.table import Table
from rich.text import Text

from farm.cli.guard import guarded
from farm.cli.terminal import STYLES, plain_console, print_lines, say
from farm.model.paths import RunFolder
from farm.model.result import RunResult, StageResult
from farm.reports.causes import failure_line
from farm.reports.observer import Observer
from farm.reports.review import review
from farm.reports.summary import headline, progress, sparkline, summary
from farm.util.text import plural

_MOST_URGENT_FIRST = ("regressed", "crashed", "error", "running", "pending", "cancelled", "skipped", "passed")
_HEARTBEAT_SECONDS = 60


class Display(Observer):
    def __init__(self, result: RunResult, folder: RunFolder, reviewed: bool = False) -> None:
        self.result, self.folder, self._reviewed = result, folder, reviewed
        for notice in result.notices:
            say(f"note: {notice}")

    def published(self) -> None:
        print_lines(summary(self.result, self.folder.path, with_checks=not self._reviewed))
        if self._reviewed:
            print_lines(line for _, stage in self.result.all_stages() for line in review(stage))


def live_display(result: RunResult, folder: RunFolder, reviewed: bool = False) -> Display:
    # The lines that -v prints would tear a table that redraws itself.
    verbose = any(type(handler) is logging.StreamHandler for handler in logging.getLogger("farm").handlers)
    return (LiveTable if sys.stdout.isatty() and not verbose else StatusLines)(result, folder, reviewed)


class StatusLines(Display):
    """One line for each change of status, for logs and pipes."""

    def __init__(self, result: RunResult, folder: RunFolder, reviewed: bool = False) -> None:
        say(f"run {result.run} of {result.suite}: {plural(len(result.own_jobs()), 'job')}")
        super().__init__(result, folder, reviewed)
        self._heartbeat = time.monotonic()

    def _say(self, text: str) -> None:
        say(f"[{time.time() - self.result.started:6.1f} s] {text}")

    def changed(self, job: str, stage: StageResult) -> None:
        where = f" on {', '.join(stage.attempt_log[-1].nodes)}" if stage.status == "running" else ""
        finding = f": {failure_line(stage)}" if stage.findings and stage.status != "pending" else ""
        self._say(f"{headline(job, stage)}{where}{finding}")

    def refresh(self) -> None:
        if time.monotonic() - self._heartbeat > _HEARTBEAT_SECONDS:
            self._heartbeat = time.monotonic()
            for job, stage in self.result.all_stages():
                if stage.status == "running":
                    self._say(headline(job.name, stage))


class LiveTable(Display):
    def __init__(self, result: RunResult, folder: RunFolder, reviewed: bool = False) -> None:
        super().__init__(result, folder, reviewed)
        console = plain_console()
        console.soft_wrap = False
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._live.start()

    def refresh(self) -> None:
        rows = self.result.all_stages()
        room = max(self._live.console.height - 5, 3)
        table = Table(box=None, caption=f"and {len(rows) - room} more stages" if len(rows) > room else None)
        for title in ("job", "stage", "node", "progress", "loss", "verdict"):
            table.add_column(title, no_wrap=title != "verdict", max_width=None if title == "verdict" else 32)
        if len(rows) > room:
            rows = sorted(rows, key=lambda row: _MOST_URGENT_FIRST.index(row[1].status))[:room]
        for job, stage in rows:
            nodes = ", ".join(stage.attempt_log[-1].nodes) if stage.attempt_log else ""
            remark = guarded(failure_line(stage))
            cells = (job.name, stage.name, nodes, progress(stage), sparkline(stage.sketch))
            verdict = Text(f"{stage.status} {remark}", STYLES[stage.status], no_wrap=True, overflow="ellipsis")
            table.add_row(*(Text(guarded(cell)) for cell in cells), verdict)
        self._live.update(table, refresh=True)

    def close(self) -> None:
        self._live.stop()


class Echo(Display):
    """Copies the first stage's log to the terminal as it grows."""

    _offset = 0

    def changed(self, job: str, stage: StageResult) -> None:
        if stage.status == "pending" and stage.attempts:
            self._offset = 0

    def refresh(self) -> None:
        job, stage = self.result.all_stages()[0]
        with suppress(OSError), self.folder.stage(job.name, stage.name).log().open("rb") as file:
            file.seek(self._offset)
            while chunk := file.read(1 << 20):
                self._offset += len(chunk)
                sys.stdout.buffer.write(chunk)
            sys.stdout.flush()

    def close(self) -> None:
        self.refresh()
