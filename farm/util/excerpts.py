"""Cuts excerpts from a job's log, and makes text safe to show."""

import gzip
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from farm.util.masking import KNOWN, shorten
from farm.util.text import decode_text, strip_terminal_codes, text_decoder

MAX_WIDTH = 400
_CHUNK = 1 << 20
_LINES_BEFORE, _LINES_AFTER, _LAST_LINES = 4, 2, 12
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Removes the control codes that would affect a terminal or break XML."""
    return _CONTROLS.sub("\ufffd", strip_terminal_codes(text))


def _shown(line: str) -> str:
    redraws = [part for part in strip_terminal_codes(line).split("\r") if part.strip()]
    return shorten(printable(KNOWN.text(redraws[-1]) if redraws else "").rstrip(), MAX_WIDTH)


def _lines(path: Path) -> Iterator[str]:
    """Yields a file's lines. A very long line is cut, so that it fits in memory."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        decode, rest = text_decoder(), ""
        while chunk := file.read(_CHUNK):
            *lines, rest = (rest[-_CHUNK:] + decode(chunk)).split("\n")
            yield from lines
        yield rest


def lines_around(path: Path, line: int | None) -> list[str]:
    """Returns the lines around `line`, which counts from 1. With None, returns a plain-text log's last lines."""
    try:
        if not path.is_file():
            return []
        if line is None:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 65536))
                lines = decode_text(file.read()).split("\n")[-_LAST_LINES:]
        else:
            lines = list(islice(_lines(path), max(0, line - 1 - _LINES_BEFORE), line + _LINES_AFTER))
    except (OSError, EOFError):
        return []
    return [text for text in map(_shown, lines) if text]
