"""Pieces of a job's log, safe to show."""

from __future__ import annotations

import gzip
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

MAX_WIDTH = 400
_CHUNK = 1 << 20
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without the codes that would steer a terminal or break XML."""
    return _CONTROLS.sub("\ufffd", _ESCAPES.sub("", text))


def _shown(line: bytes) -> str:
    redraws = [part for part in line.decode(errors="replace").split("\r") if part.strip()]
    text = printable(redraws[-1] if redraws else "").rstrip()
    return text if len(text) <= MAX_WIDTH else text[:MAX_WIDTH] + "..."


def _lines(path: Path, first: int) -> Iterator[bytes]:
    """The lines from number `first` on, each cut to a length that fits in memory."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        skip, rest = first - 1, b""
        while chunk := file.read(_CHUNK):
            if skip and (count := chunk.count(b"\n")) < skip:
                skip -= count
                continue
            *whole, rest = (rest + chunk).split(b"\n")[skip:]
            skip, rest = 0, rest[-_CHUNK:]
            yield from whole
        if rest:
            yield rest


def lines_around(path: Path, line: int | None, before: int = 4, after: int = 2) -> list[str]:
    """The lines around `line`, which counts from 1; with None, the log's last lines."""
    try:
        if not path.is_file():
            return []
        if line is None:
            lines = list(deque(_tail(path), maxlen=before + after + 6))
        else:
            first = max(1, line - before)
            lines = [text for _, text in zip(range(first, line + after + 1), _lines(path, first), strict=False)]
    except (OSError, EOFError):
        return []
    return [text for text in map(_shown, lines) if text]


def _tail(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        if file.read(2) == b"\x1f\x8b":
            return _lines(path, 1)
        file.seek(max(0, path.stat().st_size - 65536))
        return iter(file.read().split(b"\n"))
