"""The status of each job in a suite's last runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farm.model.verdict import Status, worst
from farm.util.errors import FarmError

if TYPE_CHECKING:
    from farm.history.store import History

SHOWN = 14
FAILED = ("regressed", "crashed", "error")


@dataclass
class StatusHistory:
    started: dict[str, float] = field(default_factory=dict)
    """When each run began, oldest first."""
    statuses: dict[str, dict[str, Status]] = field(default_factory=dict)
    """The status by job and then by run. An accepted run counts as passed."""
    notices: list[str] = field(default_factory=list)
    """What could not be read."""

    def failing_since(self, job: str) -> str | None:
        """The run since which the job has always failed, or None if it passed last time."""
        since = None
        for run, status in self.statuses.get(job, {}).items():
            # An `error` says nothing about the job, so it neither begins nor ends a failure.
            if status != "error":
                since = (since or run) if status in FAILED else None
        return since


def read_status_history(history: History, suite: str, before: float | None = None) -> StatusHistory:
    status_history = StatusHistory()
    try:
        stages = history.recent(SHOWN, suite, before=before)
    except FarmError as error:
        return StatusHistory(notices=[f"earlier runs are not shown: {error}"])
    status_history.notices = list(history.notices)
    for stage in stages:
        status_history.started[stage.run] = stage.started
        by_run = status_history.statuses.setdefault(stage.job, {})
        by_run[stage.run] = worst([by_run.get(stage.run, "passed"), "passed" if stage.accepted else stage.status])
    return status_history
