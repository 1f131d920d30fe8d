"""The names of the site's pages, and how their templates are filled."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment

from farm.history.summaries import StoredRun
from farm.model.paths import slug
from farm.reports.dashboard import standing
from farm.reports.dashboard.overview import NIGHT_SECONDS, SuiteOverview, commits_between
from farm.reports.html import templates
from farm.util.excerpts import printable
from farm.util.masking import shorten
from farm.util.text import plural, show_names

RUNS_A_PAGE = 30


@cache
def job_page(suite: str, job: str) -> str:
    return f"jobs/{slug(suite)}--{slug(job)}.html"


def curves_file(suite: str, job: str) -> str:
    return job_page(suite, job).removesuffix("html") + "js"


@dataclass
class GridPage:
    name: str
    runs: list[StoredRun]


def grid_pages(suite: SuiteOverview) -> list[GridPage]:
    """The newest page comes first."""
    ends = range(len(suite.runs), 0, -RUNS_A_PAGE)
    return [
        GridPage(f"nights/{slug(suite.name)}--{number}.html", suite.runs[max(end - RUNS_A_PAGE, 0) : end])
        for number, end in enumerate(ends, 1)
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 4):.3g}"


@cache
def _templates() -> Environment:
    # Values are cleaned one by one, since an unfinished escape sequence would swallow the markup after it.
    environment = templates().overlay(finalize=lambda value: printable(value) if type(value) is str else value)
    helpers = job_page, slug, plural, shorten, show_names, commits_between, standing.outcome, standing.why
    environment.globals = {
        **environment.globals,
        "hours": _hours,
        "RECENT": standing.RECENT,
        "NIGHT_SECONDS": NIGHT_SECONDS,
    }
    environment.globals |= {helper.__name__: helper for helper in helpers}
    return environment


def render(template: str, name: str, **values: Any) -> str:
    """`name` is the page's place in the site."""
    return _templates().get_template(f"dashboard/{template}.html.j2").render(root="../" * name.count("/"), **values)
