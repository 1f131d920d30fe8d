"""Writes the site. It reads one job at a time, so a long history needs little memory."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from farm.history.store import History
from farm.reports.dashboard import standing
from farm.reports.dashboard.curves import pack_curves
from farm.reports.dashboard.overview import Overview, SuiteOverview
from farm.reports.dashboard.pages import RUNS_A_PAGE, curves_file, grid_pages, job_page, render
from farm.reports.dashboard.run_folders import RunFolders, report_name
from farm.reports.dashboard.site_folder import SiteFolder
from farm.reports.dashboard.tables import RunLinks, grid_rows, run_rows
from farm.reports.dashboard.trend_charts import TimeAxis, series_names, stage_events, trends

# The first page must stay small, whatever the number of jobs. The suites share these limits.
_FIRST_PAGE_CELLS, _FIRST_PAGE_JOBS, _CHARTED_RUNS = 6000, 600, 1200
_SCRIPT = Path(__file__).parents[1] / "templates" / "dashboard" / "dashboard.js"


def write_site(history: History, path: Path) -> Path:
    """Returns the path of the first page."""
    _Site(history, path).write()
    return path / "index.html"


class _Site:
    def __init__(self, history: History, path: Path) -> None:
        self._history = history
        suites = [SuiteOverview(name, runs) for name in history.suites() if (runs := history.runs(name))]
        self._overview = Overview(sorted(suites, key=lambda suite: -suite.runs[-1].started))
        self._run_folders = RunFolders(run.run for suite in suites for run in suite.runs)
        self._folder = SiteFolder(path, self._names())
        self._reports: dict[str, str] = {}
        """The place of each report in the site, by run."""

    def _names(self) -> Iterator[str]:
        yield from ("index.html", "dashboard.js", *map(report_name, self._run_folders.with_report))
        for suite in self._overview.suites:
            yield from (page.name for page in grid_pages(suite))
            for job in self._history.jobs(suite.name):
                yield from (job_page(suite.name, job), curves_file(suite.name, job))

    def write(self) -> None:
        for run in self._run_folders.with_report:
            if report := self._run_folders.report(run):
                self._folder.write(self._reports.setdefault(run, report_name(run)), report)
        self._folder.write("dashboard.js", _SCRIPT.read_text("utf-8"))
        for suite in self._overview.suites:
            links = RunLinks(suite.runs, self._reports, "../")
            for job, stages in groupby(self._history.summaries(suite.name), key=lambda rows: rows[0].job):
                self._write_job(suite, job, [each for rows in stages if (each := self._stage(suite, rows, links))])
            pages = grid_pages(suite)
            for page in pages:
                rows = grid_rows(suite.outcomes, page.runs, links, self._page_of(suite))
                self._render("nights", page.name, suite=suite, page=page, pages=pages, rows=rows)
        self._write_index()
        self._folder.finish()

    @staticmethod
    def _page_of(suite: SuiteOverview) -> dict[str, str]:
        return {job: job_page(suite.name, job) for job in suite.outcomes}

    def _render(self, template: str, name: str, **values: Any) -> None:
        values |= {"reports": self._reports, "folders": self._run_folders, "findings_of": self._history.findings}
        self._folder.write(name, render(template, name, **values))

    def _stage(self, suite: SuiteOverview, stored: standing.Rows, links: RunLinks) -> dict[str, Any] | None:
        # A run that began after the suite's runs were listed is left for the next build.
        stored = [row for row in stored if row.run in links]
        for row in stored:
            self._run_folders.complete(row)
        last = {row.run: row for row in stored}
        if not (rows := list(last.values())):
            return None
        names, axis = series_names(rows), TimeAxis([row.started for row in rows])
        charts, events = trends(rows, names, axis), stage_events(rows)
        suite.add(rows, [row for row in stored if last[row.run] is not row])
        self._overview.add(rows, charts)
        places = {row.id: place for place, row in enumerate(rows)}
        curves = pack_curves(((places[row_id], each) for row_id, each in self._history.curves(list(places))), names)
        drawable = sorted(place for place, each in curves["runs"].items() if each)
        good = [place for place in drawable[:-1] if rows[place].status == "passed"] or drawable[-2:-1] or drawable
        return {
            "rows": rows,
            "failure": standing.failure_of(rows),
            "flakiness": standing.flakiness(rows),
            "axis": axis,
            "trends": charts,
            "events": events,
            "all_events": sorted(events + [e for chart in charts for e in chart.events], key=lambda e: -e.place),
            "overlay": (drawable[-1], good[-1]) if drawable else None,
            "curves": curves,
            "table": run_rows(rows, links),
        }

    def _write_job(self, suite: SuiteOverview, job: str, stages: list[dict[str, Any]]) -> None:
        if stages:
            stages.sort(key=lambda stage: stage["rows"][0].id)
            script = curves_file(suite.name, job)
            curves = json.dumps([stage["curves"] for stage in stages], separators=(",", ":"))
            self._folder.write(script, f"const CURVES = {curves};\n")
            self._render("job", job_page(suite.name, job), suite=suite, job=job, stages=stages, script=script)

    def _write_index(self) -> None:
        overview = self._overview
        overview.finish()
        sections = [self._suite_section(suite) for suite in overview.suites]
        self._render("index", "index.html", overview=overview, sections=sections, notices=self._history.notices)

    def _suite_section(self, suite: SuiteOverview) -> dict[str, Any]:
        count, page_of, pages = len(self._overview.suites), self._page_of(suite), grid_pages(suite)
        night, links = suite.last_night(), RunLinks(suite.runs, self._reports, "")
        # Jobs that need attention come first, and retired ones last.
        order = {"passed": 1, "accepted": 1, None: 2}
        jobs = sorted(suite.outcomes, key=lambda job: order.get(night.get(job), 0))[: _FIRST_PAGE_JOBS // count + 1]
        runs = suite.runs[-min(_FIRST_PAGE_CELLS // count // (len(jobs) or 1) + 1, RUNS_A_PAGE) :]
        charted = suite.runs[-(_CHARTED_RUNS // count + 1) :]
        axis, everything = TimeAxis([run.started for run in charted]), range(len(charted))
        uses = [suite.gpu_by_run[run.run] for run in charted]
        hours = {"GPU-hours used": [each.used for each in uses], "GPU-hours saved": [each.saved for each in uses]}
        return {
            "suite": suite,
            "counts": Counter(night.values()),
            "absent": [job for job, outcome in night.items() if outcome == "absent"],
            "runs": runs,
            "rows": grid_rows({job: suite.outcomes[job] for job in jobs}, runs, links, page_of),
            "pages": pages,
            "charted": links.as_json(charted, {run.run: page.name for page in pages for run in page.runs}),
            "gpu_charts": [
                axis.draw(f"{name}, by run", dict(enumerate(values)), everything, everything, from_zero=True)
                for name, values in hours.items()
                if any(values)
            ],
            "costliest": sorted(suite.gpu_by_job.items(), key=lambda each: -each[1].used)[:5],
        }
