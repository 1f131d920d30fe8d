"""`farm check`."""

from typing import Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.cli.guard import print_json
from farm.cli.terminal import print_summary


def check(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Logs, metric files, - or wandb://ENTITY/PROJECT/RUN.")
    ],
    as_json: arguments.AsJson = False,
    baseline: Annotated[
        list[str] | None, Option(metavar="FILE", help="A trusted run. Give three or more, oldest first.")
    ] = None,
    require_baseline: Annotated[bool, Option("--require-baseline", help="Exit 3 with under three.")] = False,
    resume_of: Annotated[str | None, Option(metavar="FILE", help="The run that these resume.")] = None,
    from_step: Annotated[int | None, Option(min=0, metavar="N", help="The step that they resume from.")] = None,
    asserts: arguments.Asserts = None,
    checks: arguments.Checks = None,
    steps: arguments.Steps = None,
    profile: arguments.Profile = "auto",
    series: arguments.SeriesNames = None,
    patterns: arguments.Patterns = None,
    kind: Annotated[str | None, Option(metavar="KIND", help="train, resume, infer or command.")] = None,
    strict: arguments.Strict = False,
    verbose: arguments.Verbose = False,
) -> None:
    """Judge saved logs or metric files, each on its own, without Ray."""
    from farm.api import saved_files
    from farm.model.paths import result_json

    with saved_files.called_as("check"):
        result = saved_files.check(
            files,
            baseline=baseline,
            require_baseline=require_baseline,
            resume_of=resume_of,
            from_step=from_step,
            asserts=asserts,
            checks=checks,
            steps=steps,
            profile=profile,
            series=arguments.series_names(series),
            patterns=patterns,
            kind=kind,
            strict=strict,
        )
    if as_json:
        print_json(result_json(result).decode())
    else:
        print_summary(result)
    raise Exit(result.exit_status)
