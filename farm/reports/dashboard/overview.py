"""Gathers what the first page says, one stage at a time, so that no stage's runs need to be kept."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from farm.history.summaries import StageSummary, StoredRun
from farm.reports.dashboard.standing import RECENT, Failure, Rows, failure_of, flakiness, job_outcome, outcome
from farm.reports.dashboard.trend_charts import Trend
from farm.util.errors import InputError
from farm.util.git import git
from farm.util.text import plural

# Reruns and sweeps of a few jobs belong to the night before them, but the last nightly run does not.
NIGHT_SECONDS = 18 * 3600
RETIRED_SECONDS = 14 * 86400
LISTED_COMMITS = 5
Remark = tuple[StageSummary, str]


@dataclass
class GpuUse:
    used: float = 0.0
    saved: float = 0.0
    """In hours, as is `used`."""

    def add(self, row: StageSummary) -> None:
        self.used += (row.gpu_seconds or 0) / 3600
        self.saved += (row.gpu_seconds_saved or 0) / 3600


@dataclass
class SuiteOverview:
    name: str
    runs: list[StoredRun]
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)
    """By job and then by run."""
    gpu_by_run: dict[str, GpuUse] = field(default_factory=lambda: defaultdict(GpuUse))
    gpu_by_job: dict[str, GpuUse] = field(default_factory=lambda: defaultdict(GpuUse))
    unknown_savings: int = 0
    """How many failed stages have no record of what stopping them saved."""

    def add(self, rows: Rows, repeated: Rows) -> None:
        """`repeated` are the rows that a later one of the same run replaced. They used GPUs all the same."""
        by_run = self.outcomes.setdefault(rows[0].job, {})
        for row in rows:
            by_run[row.run] = job_outcome([outcome(row), by_run[row.run]]) if row.run in by_run else outcome(row)
            self.unknown_savings += row.gpu_seconds_saved is None and row.status == "regressed"
        for row in (*rows, *repeated):
            self.gpu_by_run[row.run].add(row)
            self.gpu_by_job[row.job].add(row)

    def within(self, seconds: float) -> list[StoredRun]:
        """The latest run, and those that began up to this long before it."""
        return [run for run in self.runs if run.started > self.runs[-1].started - seconds]

    def last_night(self) -> dict[str, str]:
        """Each job's latest outcome in the night, or `absent` for one that has run lately but not then."""
        lately, night = ({run.run for run in self.within(seconds)} for seconds in (RETIRED_SECONDS, NIGHT_SECONDS))
        order = {run.run: number for number, run in enumerate(self.runs)}
        latest = {job: max(by_run, key=lambda run: order.get(run, -1)) for job, by_run in self.outcomes.items()}
        return {
            job: self.outcomes[job][run] if run in night else "absent" for job, run in latest.items() if run in lately
        }

    def is_retired(self, last: StageSummary, now: float) -> bool:
        """True if the stage's `last` run was weeks ago, or if its job has since passed a whole run without it."""
        later = takewhile(lambda run: run.started > last.started, reversed(self.runs))
        whole = [run.run for run in later if run.status in ("passed", "regressed", "crashed")]
        return last.started < now - RETIRED_SECONDS or "passed" in map(self.outcomes[last.job].get, whole)

    def gpu_totals(self) -> dict[str, GpuUse]:
        spans = {"Last night": NIGHT_SECONDS, "Last 30 days": 30 * 86400, "All runs": float("inf")}
        uses = {name: [self.gpu_by_run[run.run] for run in self.within(span)] for name, span in spans.items()}
        return {name: GpuUse(sum(u.used for u in each), sum(u.saved for u in each)) for name, each in uses.items()}


@dataclass
class Overview:
    suites: list[SuiteOverview]
    failures: list[Failure] = field(default_factory=list)
    retired: list[Failure] = field(default_factory=list)
    """Those of stages that are no longer run. Most have been renamed or removed."""
    errors: list[Remark] = field(default_factory=list)
    flaky: list[Remark] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)
    changes: list[Remark] = field(default_factory=list)
    """Recent change points that no accepted run has followed."""

    @property
    def latest(self) -> float:
        return max((suite.runs[-1].started for suite in self.suites), default=0.0)

    def headline(self) -> str:
        """It says that nothing is failing only if every suite's latest run reached its verdicts."""
        if failing := {(each.latest.suite, each.latest.job) for each in self.failures}:
            return f"{plural(len(failing), 'job')} {'is' if len(failing) == 1 else 'are'} failing"
        if unjudged := {(row.suite, row.job) for row, _ in self.errors}:
            return f"{plural(len(unjudged), 'job')} could not be judged"
        suites = [suite for suite in self.suites if suite.runs[-1].started >= self.latest - RETIRED_SECONDS]
        for suite in suites:
            run = suite.runs[-1]
            if run.status == "running":
                return "A run is in progress"
            is_accepted = any(by_run.get(run.run) == "accepted" for by_run in suite.outcomes.values())
            if run.status != "passed" and not (run.status == "regressed" and is_accepted):
                return f"The latest run of {suite.name} did not pass"
        return "Nothing is failing" if suites else "No runs yet"

    def add(self, rows: Rows, trends: list[Trend]) -> None:
        last, failure = rows[-1], failure_of(rows)
        self.failures += [failure] if failure else []
        if last.started < self.latest - RETIRED_SECONDS:
            return
        self.errors += [(last, last.finding or "")] if last.status == "error" else []
        self.flaky += [(last, evidence)] if (evidence := flakiness(rows)) else []
        self.warnings += [(last, last.warning)] if last.warning and not failure else []
        since = max([rows[-RECENT:][0].started, *(row.started for row in rows if row.accepted)])
        for trend in trends:
            found = zip(trend.changes, trend.events, strict=True)
            self.changes += [(last, event.text) for each, event in found if trend.is_main and each.last.started > since]

    def finish(self) -> None:
        """Sets aside the stages that are no longer run, and puts the newest failures first."""
        suites = {suite.name: suite for suite in self.suites}

        def is_retired(row: StageSummary) -> bool:
            return suites[row.suite].is_retired(row, self.latest)

        failures = sorted(self.failures, key=lambda each: -each.same_since.started)
        self.retired = [each for each in failures if is_retired(each.last_row)]
        self.failures = [each for each in failures if not is_retired(each.last_row)]
        self.errors = [(row, text) for row, text in self.errors if not is_retired(row)]


def commits_between(good: str | None, bad: str | None) -> tuple[int, list[str]]:
    """How many commits the range has, and the newest of them, if the current folder's repository has the range."""
    if good != bad and all(re.fullmatch(r"[0-9a-f]{7,64}", each or "") for each in (good, bad)):
        with suppress(InputError):
            lines = git(Path(), "log", "--no-show-signature", "--format=%h %s", "--abbrev=10", f"{good}..{bad}", "--")
            commits = lines.split("\n") if lines else []
            return len(commits), commits[:LISTED_COMMITS]
    return 0, []
