"""The list of commands.

Every start loads all of their modules, so each command imports the rest of the farm in its own body.
"""

from typing import Annotated

import typer

import farm
from farm.cli import arguments, baseline, check, dashboard, explain, head, history, init, prune, revisions, run, runs

_TAKES_A_COMMAND = {"allow_interspersed_args": False}
app = typer.Typer(name="farm", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(farm.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Runs training jobs on Ray, checks them live, and stops those that regress."""


app.command()(run.demo)
app.command(context_settings=_TAKES_A_COMMAND)(init.init)
app.command()(run.run)
app.command(context_settings=_TAKES_A_COMMAND)(run.watch)
for _command in (
    check.check,
    runs.status,
    runs.logs,
    runs.stop,
    runs.report,
    explain.explain,
    history.accept,
    history.history,
    dashboard.dashboard,
    prune.prune,
    revisions.compare,
    revisions.bisect,
    init.schema,
):
    app.command()(_command)
app.add_typer(baseline.app, name="baseline")
app.command(hidden=True)(head.head)
