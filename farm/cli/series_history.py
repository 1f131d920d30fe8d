"""What `farm history --series` prints."""

from collections.abc import Sequence
from typing import Literal

from farm.api.trends import HistoryRow, series_rows
from farm.checks.drift import commit_range
from farm.cli.guard import print_json
from farm.cli.terminal import print_notes
from farm.history.store import History
from farm.history.trends import ChangePoint, change_points
from farm.model.context import DRIFT_RUNS
from farm.reports.summary import sparkline
from farm.util.text import show_number


def print_series(
    store: History, series: str, jobs: Sequence[str], last: int, form: Literal["text", "json", "csv"]
) -> None:
    suites = store.suites()
    stages = (each for suite in suites for each in store.summaries(suite, last=last, verify=True, containing=jobs))
    try:
        rows = series_rows(stages, series)
    finally:
        print_notes(store.notices)
    if form == "json":
        print_json(rows.to_json())
    elif form == "csv":
        print(rows.to_csv(), end="")
    elif not rows:
        print("no runs match")
    else:
        groups: dict[tuple[str, str, str], list[HistoryRow]] = {}
        for row in rows:
            groups.setdefault((row.suite, row.job, row.stage), []).append(row)
        # A drift is too slow to show in the few runs that are listed.
        for longer in (
            each for s in suites for each in store.summaries(s, last=max(last, DRIFT_RUNS), containing=jobs)
        ):
            if shown := groups.get((longer[0].suite, longer[0].job, longer[0].stage)):
                print("\n".join([*_table(shown, series), *map(_sentence, change_points(longer, series))]))


def _table(rows: list[HistoryRow], series: str) -> list[str]:
    values = [row.value for row in rows if row.value is not None and row.status == "passed"]
    lines = [f"{rows[0].suite}: {rows[0].job} / {rows[0].stage}   {series} {sparkline(values)}"]
    for row in rows:
        numbers = {"last" if row.points else "": row.value, "min": row.min, "max": row.max}
        said = "".join(f"{name} {show_number(each):<12}" for name, each in numbers.items() if each is not None)
        trust = "accepted" if row.accepted else "trusted" if row.trusted else " ".join(row.reason.split())
        lines.append(
            f"  {row.run}  {row.time:%F}  {row.status:<9} {(row.commit or '')[:10]:<10} {said} {trust}".rstrip()
        )
    return lines


def _sentence(change: ChangePoint) -> str:
    how = (
        f"in run {change.first.run}"
        if change.last is change.first
        else f"from run {change.first.run} to {change.last.run}"
    )
    levels = f"from {show_number(change.before)} to {show_number(change.after)}"
    return f"  changed by {change.share:+.2%}, {levels}, {how}; it began {commit_range(change.good, change.bad)}"
