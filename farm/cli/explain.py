"""`farm explain`."""

from typing import Annotated

from typer import Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.terminal import print_lines


def explain(
    run: arguments.RunName = "last",
    job: Annotated[
        str | None, Option("-k", metavar="JOB", help="Only jobs whose name contains this. Default: those at fault.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="RUN", help="Compare with this run. Default: the trusted runs before it.")
    ] = None,
    as_json: arguments.AsJson = False,
    history: arguments.HistoryAt = None,
) -> None:
    """Print the causes of a run's failures, and all that differs from the last good runs."""
    from pydantic_core import to_json

    from farm.api import explanations
    from farm.reports.explanation import explanation_lines

    run_id, stages = explanations.explain(run, job, against, history)
    if as_json:
        print_json(to_json({"run": run_id, "stages": stages}, indent=1, inf_nan_mode="null").decode())
    else:
        print_lines([(f"run {run_id}", "detail"), *(line for each in stages for line in explanation_lines(each))])
