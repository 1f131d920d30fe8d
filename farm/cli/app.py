"""The list of commands."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Annotated

import typer

import farm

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
) -> None:
    """Runs training jobs on Ray, checks them live, and stops those that regress."""


for _module, _name in (
    ("demo", "demo"),
    ("run", "run"),
    ("watch", "watch"),
    ("check", "check"),
    ("history", "accept"),
    ("history", "history"),
    ("schema", "schema"),
):
    if importlib.util.find_spec(f"farm.cli.{_module}"):
        app.command()(getattr(importlib.import_module(f"farm.cli.{_module}"), _name))
