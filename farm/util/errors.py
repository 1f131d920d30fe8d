"""The errors that users see as a message, never as a traceback."""

import difflib
from collections.abc import Iterable

from farm.util.masking import KNOWN


class FarmError(Exception):
    """The farm or the cluster could not do its part."""

    exit_status = 3

    def __init__(self, *arguments: object) -> None:
        # A message often quotes a library's, which may quote a URL or a token.
        super().__init__(*(KNOWN.text(each) if isinstance(each, str) else each for each in arguments))


class InputError(FarmError):
    """The suite, an input file or an argument is wrong."""

    exit_status = 2


class Lost(FarmError):
    """A node, an actor or a port was lost. The stage is tried again."""


class DiskFull(FarmError):
    """A write lacked room. Trying again would not help."""


class CannotPlace(FarmError):
    """The job's private Ray waits for more CPUs or GPUs than its stage has."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a suggestion to append to a message, or an empty string if no choice is close."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
