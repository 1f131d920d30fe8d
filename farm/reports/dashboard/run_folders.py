"""What the site takes from the run folders that still exist."""

import re
from collections.abc import Iterable
from contextlib import suppress

from farm.history.summaries import StageSummary
from farm.model.paths import RunFolder, slug
from farm.model.result import StageResult
from farm.util.errors import InputError

_LOG_LINK = re.compile(r'<a href="(?!https?://|#)[^"]*">([^<]*)</a>')
_RELOAD = '<meta http-equiv="refresh" content="5">'


def report_name(run: str) -> str:
    return f"reports/{slug(run)}/report.html"


def _own_folder(run: str) -> RunFolder | None:
    """The run's folder, unless it was pruned, or was an --out folder that a later run has taken."""
    if re.fullmatch(r"\w[\w.-]*", run):
        folder = RunFolder.for_run(run)
        with suppress(OSError), folder.result.open("rb") as file:
            return folder if f'"{run}"'.encode() in file.read(200) else None
    return None


class RunFolders:
    def __init__(self, runs: Iterable[str]) -> None:
        self._folders = {run: folder for run in runs if (folder := _own_folder(run))}
        self.with_report = [run for run, folder in self._folders.items() if folder.report.is_file()]
        self._missing: dict[str, dict[tuple[str, str], tuple[bool, float, str | None]]] = {}
        self._details: dict[str, dict[tuple[str, str], StageResult]] = {}

    def report(self, run: str) -> str | None:
        """The report without the links to its logs, which stay out of the site."""
        with suppress(OSError):
            return _LOG_LINK.sub(r"\1", self._folders[run].report.read_text("utf-8", "replace")).replace(_RELOAD, "")
        return None

    def _stages(self, run: str) -> dict[tuple[str, str], StageResult]:
        with suppress(KeyError, InputError):
            return {(job.name, stage.name): stage for job, stage in self._folders[run].read_result().all_stages()}
        return {}

    def failed_stage(self, row: StageSummary) -> StageResult | None:
        """result.json has more to say of a failure than the history does, such as the change to the code."""
        if row.run not in self._details:
            self._details[row.run] = {name: stage for name, stage in self._stages(row.run).items() if stage.failed}
        return self._details[row.run].get((row.job, row.stage))

    def complete(self, row: StageSummary) -> None:
        """Adds what the first release kept only in result.json."""
        if row.gpu_seconds_saved is None:
            if row.run not in self._missing:
                stages = self._stages(row.run).items()
                self._missing[row.run] = {name: (s.flaky, s.gpu_seconds_saved, s.first_bad) for name, s in stages}
            if found := self._missing[row.run].get((row.job, row.stage)):
                row.flaky, row.gpu_seconds_saved, row.first_bad = found
