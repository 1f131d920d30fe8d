"""Stands between all that the command prints and its standard output and error.

Users' text is everywhere: in logs, names, findings and errors. So no command makes it safe by itself. The guard removes
escape sequences, masks secrets, and under GitHub Actions breaks up whatever would be read as a workflow command.
"""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from farm.util.excerpts import printable
from farm.util.masking import KNOWN, Masker

# Actions reads `::` after any blanks at the start of a line, and `##[` anywhere. A carriage return ends a line too.
_COMMAND = re.compile(r"(?:^|(?<=\r))[^\S\r\n]*:(?=:)|##(?=\[)", re.MULTILINE)
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_LONGEST_ESCAPE = 4096


def under_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _defused(text: str) -> str:
    return _COMMAND.sub(r"\g<0> ", text) if under_github() else text


def _plain(text: str) -> str:
    """Keeps carriage returns, with which progress bars redraw themselves. Keras adds backspaces to them."""
    return "\r".join(map(printable, text.replace("\b", "").split("\r")))


def guarded(text: str) -> str:
    """Does the guard's work on whole lines, for rich, which must write past it to add the farm's own colours."""
    return _defused(KNOWN.text(printable(text)))


class Guard(io.RawIOBase):
    """A job's output comes in chunks, which may end inside a character, an escape, a secret or a command."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor, self._encoding = descriptor, encoding
        self._decode = codecs.getincrementaldecoder(encoding)("replace").decode
        self._masker = Masker()
        self._escape = ""
        self._line = ""
        """The end of what has been written of the current line, without its leading blanks."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        self._pass_on(bytes(data), last=False)
        return len(data)

    def drain(self) -> None:
        """Writes what was held back."""
        self._pass_on(b"", last=True)

    def write_own(self, data: bytes) -> None:
        self.drain()
        self._write(b"\n" * bool(self._line) + data)
        self._line = ""

    def _pass_on(self, data: bytes, last: bool) -> None:
        text = self._escape + self._decode(data, last)
        unfinished = None if last else _UNFINISHED_ESCAPE.search(text, max(len(text) - _LONGEST_ESCAPE, 0))
        text, self._escape = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        self._masker.add(KNOWN.secrets)
        text = self._masker.stream(_plain(text).encode(), last).decode(errors="replace")
        # The other stream may have ended the line meanwhile, so the text must be safe after its start and without it.
        line = _defused(self._line + _defused(text))
        self._write(line[len(self._line) :].encode(self._encoding, "backslashreplace"))
        self._line = line[max(line.rfind("\n"), line.rfind("\r")) + 1 :].lstrip()[-2:].replace("::", ":")

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._descriptor, view) :]


@contextmanager
def guarding_output() -> Iterator[None]:
    """The streams stay guarded afterwards, for what Python prints as it exits."""
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if isinstance(original := getattr(sys, name), io.TextIOWrapper):
                # A name that the locale cannot spell must not cost the verdict.
                original.reconfigure(errors="backslashreplace")
                guard: Any = Guard(original.fileno(), original.encoding)
                setattr(sys, name, io.TextIOWrapper(guard, original.encoding, original.errors, line_buffering=True))
                stack.callback(_finish, getattr(sys, name), guard)
        yield


def _finish(stream: io.TextIOWrapper, guard: Guard) -> None:
    with suppress(OSError):
        stream.flush()
        guard.drain()


def print_own(line: str) -> None:
    """Prints, on a line of its own and past the guard, text that the farm has made safe in another way."""
    sys.stdout.flush()
    stream, data = sys.stdout.buffer, f"{line}\n".encode()
    stream.write_own(data) if isinstance(stream, Guard) else stream.write(data)


def print_command(command: str) -> None:
    """Prints one of the farm's own workflow commands."""
    print_own(f"::{guarded(command.removeprefix('::'))}")


def print_json(text: str) -> None:
    """Spells with JSON's own escapes what the guard would change, so that a program reads the same values."""
    print_own(re.sub("[\x7f-\x9f\u2028\u2029]|(?<=##)\\[", lambda match: f"\\u{ord(match[0]):04x}", text.rstrip()))
