"""The arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farm.cli.terminal import show_log
from farm.util.errors import InputError
from farm.util.text import parse_duration

Suite = Annotated[Path, Argument(metavar="SUITE", help="The suite's YAML file.", show_default=False)]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="The run folder. Default: under the farm's home.")]
Select = Annotated[
    list[str] | None, Option("-k", metavar="TEXT", help="Only jobs whose name contains this. Repeatable.")
]
Address = Annotated[
    str | None, Option("--address", metavar="ADDRESS", help="A Ray to join: auto, HOST:PORT or http://HOST:8265.")
]
NumCpus = Annotated[int | None, Option("--num-cpus", min=1, metavar="N", help="CPUs of the embedded Ray.")]
NumGpus = Annotated[int | None, Option("--num-gpus", min=0, metavar="N", help="GPUs of the embedded Ray.")]
Cpu = Annotated[bool, Option("--cpu", help="Run GPU stages without GPUs.")]
HistoryAt = Annotated[
    str | None,
    Option("--history", metavar="URL", help="A SQLite file or a postgresql:// URL. Default: $FARM_HISTORY."),
]
Strict = Annotated[bool, Option("--strict", help="Fail a stage that gets a warning.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=show_log, help="Print the farm's decisions as it makes them.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Asserts = Annotated[
    list[str] | None, Option("--assert", metavar="EXPR", help="Such as 'eval/score >= 0.69'. Repeatable.")
]
Checks = Annotated[str | None, Option("--checks", metavar="YAML", help="A stage's `checks` mapping, inline.")]
Patterns = Annotated[
    list[str] | None, Option("--pattern", metavar="REGEX", help="For log lines; each named group is a metric.")
]
SeriesNames = Annotated[
    list[str] | None, Option("--series", metavar="KIND=NAME", help="Which metric is the loss, grad_norm, lr or step.")
]
Steps = Annotated[int | None, Option("--steps", min=1, metavar="N", help="The last step that it must reach.")]
Profile = Annotated[str, Option("--profile", metavar="NAME", help="supervised, rl, or auto to recognise the run.")]
Seed = Annotated[
    int | None, Option("--seed", min=0, max=2**32 - 1, metavar="N", help="Seed Python, NumPy and torch for the script.")
]
Command = Annotated[list[str], Argument(metavar="-- COMMAND...", help="The training command.", show_default=False)]
RunName = Annotated[
    str, Argument(metavar="[RUN]", help="A run's id or folder. Default: the latest.", show_default=False)
]


def series_names(pairs: list[str] | None) -> dict[str, str]:
    return {kind: name for kind, _, name in (pair.partition("=") for pair in pairs or ())}


def seconds(flag: str, text: str | None, parse: Callable[[str], float] = parse_duration) -> float | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
