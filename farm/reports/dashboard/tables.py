"""The rows of the large tables. A template would take several times as long over a year of them."""

import time
from collections.abc import Sequence
from html import escape

from markupsafe import Markup
from pydantic_core import to_json

from farm.history.summaries import StoredRun
from farm.model.paths import slug
from farm.reports.dashboard.standing import Rows, outcome, why
from farm.reports.html import SYMBOLS
from farm.util.excerpts import printable
from farm.util.masking import shorten
from farm.util.text import show_duration

_LONGEST_REASON = 600


def _text(text: str) -> str:
    return escape(text if text.isprintable() else printable(text))


class RunLinks:
    """What each table repeats of a suite's runs. `root` leads from the page to the top of the site."""

    def __init__(self, runs: Sequence[StoredRun], reports: dict[str, str], root: str) -> None:
        self.root = root
        self.report = {run.run: root + reports[run.run] for run in runs if run.run in reports}
        self.slug = {run.run: slug(run.run) for run in runs}
        self.time = {run.run: time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.started)) for run in runs}

    def __contains__(self, run: str) -> bool:
        return run in self.slug

    def as_json(self, runs: Sequence[StoredRun], pages: dict[str, str]) -> str:
        """The runs as the page's script takes them. `pages` says where each leads if its report is gone."""
        found = [
            {"status": "passed", "report": self.report.get(run.run), "anchor": pages[run.run]}
            | {"label": f"{self.time[run.run]} · {(run.commit or 'no commit')[:10]}"}
            for run in runs
        ]
        return to_json(found).decode()


def grid_rows(
    outcomes: dict[str, dict[str, str]], runs: Sequence[StoredRun], links: RunLinks, pages: dict[str, str]
) -> list[Markup]:
    """A row for each job. A cell leads to its run's report, or to the run on the job's page if the report is gone."""
    rows = []
    for job, by_run in outcomes.items():
        page, cells = links.root + pages[job], []
        for run in runs:
            if (state := by_run.get(run.run)) is None:
                cells.append("<td></td>")
                continue
            target = links.report.get(run.run) or f"{page}#{links.slug[run.run]}"
            cells.append(f'<td class="{state}"><a href="{target}" title="{state}">{SYMBOLS.get(state, "·")}</a></td>')
        name = _text(shorten(job, 200))
        rows.append(Markup(f'<tr><th scope="row"><a href="{page}">{name}</a></th>{"".join(cells)}</tr>'))
    return rows


def run_rows(rows: Rows, links: RunLinks) -> Markup:
    """A stage's runs, newest first."""
    lines = []
    for row in reversed(rows):
        state, when, report = outcome(row), links.time[row.run], links.report.get(row.run)
        note = why(row) or (f"warning: {row.warning}" if row.warning else "")
        cells = (
            f'<a href="{report}">{when}</a>' if report else when,
            _text((row.commit or "")[:10]) + " with local changes" * row.dirty,
            f"<b>{SYMBOLS.get(state, '·')} {state}</b>",
            "" if row.last_step is None else f"step {row.last_step}",
            show_duration(row.seconds),
            _text(row.run),
            note and _text(shorten(note, _LONGEST_REASON)),
        )
        lines.append(f'<tr class="{state}" data-run="{links.slug[row.run]}"><td>{"</td><td>".join(cells)}</td></tr>')
    return Markup("\n".join(lines))
