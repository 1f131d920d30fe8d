"""What commands do to the terminal and the process: summaries, errors, signals and GitHub's workflow commands."""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from farm.cli.guard import guarded, print_command, print_own, under_github
from farm.util.errors import FarmError
from farm.util.excerpts import printable

if TYPE_CHECKING:
    from rich.console import Console

    from farm.driver.interruption import Interruption
    from farm.model.result import RunResult

STYLES = {
    **dict.fromkeys(("skipped", "pending", "detail"), "dim"),
    **dict.fromkeys(("regressed", "crashed"), "bold red"),
    **dict.fromkeys(("cancelled", "note"), "yellow"),
    **dict.fromkeys(("passed", "added"), "green"),
    "removed": "red",
    "error": "bold magenta",
    "running": "cyan",
    "finding": "bold",
}


def plain_console() -> "Console":
    """A console that reads no markup or emoji codes into text. It writes past the guard, so give it `guarded` text."""
    from rich.console import Console

    sys.stdout.flush()
    return Console(file=sys.__stdout__, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    # A closed pipe must not end the sweep.
    with suppress(OSError):
        print(guarded(text).replace("\n", " "), flush=True)


def print_notes(notices: list[str]) -> None:
    """They go to standard error, since a program may be reading the output."""
    for notice in notices:
        print(f"note: {notice}", file=sys.stderr)


def print_summary(result: "RunResult", folder: Path | None = None) -> None:
    from farm.reports.summary import summary

    print_lines(summary(result, folder))


def print_lines(lines: Iterable[tuple[str, str]]) -> None:
    """Each line comes with its tone, which a terminal shows as a colour."""
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        console = plain_console()
        for line, tone in lines:
            console.print(guarded(line), style=STYLES.get(tone))
    else:
        with suppress(BrokenPipeError):
            print("".join(f"{line}\n" for line, _ in lines), end="", flush=True)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "farm: " + printable(record.getMessage()).replace("\n", " ")


def show_log(wanted: bool) -> None:
    """Prints what goes to farm.log on standard error too."""
    logger = logging.getLogger("farm")
    if wanted and not logger.handlers:
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_LogFormatter())
        logger.setLevel(logging.INFO)


@contextmanager
def stopping_on_signals(interruption: "Interruption") -> Iterator[None]:
    """Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, so that the reports are still written."""

    def request(number: int, frame: object) -> None:
        interruption.request(f"interrupted by {signal.Signals(number).name}")

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, request) or signal.SIG_DFL)
        yield


def reported_to_github(work: "Callable[[], RunResult]") -> "RunResult":
    """Under GitHub Actions, adds the result's job summary and annotations."""
    from farm.reports import github

    if not under_github():
        return work()
    # Ray's own processes share the output and do not pass the guard, so commands are also turned off while they run.
    token = secrets.token_hex(16)
    print_own(f"::stop-commands::{token}")
    try:
        result = work()
    finally:
        print_own(f"::{token}::")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(github.job_summary(result, github.MAX_SUMMARY_BYTES - file.tell()))
    for command in github.annotations(result):
        print_command(command)
    return result


def exit_status_of(command: Callable[[], int]) -> int:
    """Runs a command, and prints any error as one line in place of a traceback."""
    try:
        return command()
    except KeyboardInterrupt:
        return 130
    except FarmError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        message = f"{error.strerror or error}" + (f": {error.filename}" if error.filename else "")
        status = FarmError.exit_status
    except Exception as error:
        if os.environ.get("FARM_DEBUG"):
            raise
        # Python's own exit status for an exception is 1, which would read as a regression.
        message = f"internal error: {type(error).__name__}: {error} (FARM_DEBUG=1 shows where)"
        status = FarmError.exit_status
    print(f"farm: {message}", file=sys.stderr)
    return status
