"""`farm dashboard`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from farm.cli import arguments
from farm.cli.terminal import print_notes

Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The site's folder. Default: dashboard, in the farm's home.")
]


def dashboard(out: Out = None, history: arguments.HistoryAt = None) -> None:
    """Write the history as a static site, and print the path of its first page."""
    from farm.driver.dead_runs import end_dead_runs
    from farm.history import open_history
    from farm.model.paths import make_home
    from farm.reports.dashboard.site import write_site

    with open_history(history) as store:
        end_dead_runs(store)
        index = write_site(store, out.absolute() if out else make_home() / "dashboard")
    print_notes(store.notices)
    print(index)
