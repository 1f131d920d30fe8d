"""Reads a saved log or metric file, in whichever format it turns out to be."""

import gzip
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from farm.events import Event
from farm.readers.base import CHUNK, FileHead, FormatReader
from farm.readers.json_document import JsonDocumentReader
from farm.readers.json_lines import JsonLinesReader
from farm.readers.log import LogReader
from farm.readers.steps import StepCounter
from farm.readers.tables import TableReader
from farm.readers.tensorboard import EventFileReader
from farm.util.errors import InputError
from farm.util.text import decode_text, text_decoder

FORMATS: tuple[type[FormatReader], ...] = (EventFileReader, JsonDocumentReader, JsonLinesReader, TableReader)
"""The first that recognises a file reads it. A file that none recognises is read as a log."""
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"BZh9": "compressed with bzip2; only gzip is read",
    b"\xfd7zXZ": "compressed with xz; only gzip is read",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; only gzip is read",
}


class FileReader:
    """Chooses a format from `start`, the file's first bytes. The caller must still feed those bytes."""

    def __init__(
        self,
        name: str,
        start: bytes,
        patterns: Sequence[str] = (),
        step_name: str | None = None,
        from_step: int | None = None,
    ) -> None:
        self._name = name
        for magic, what in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InputError(f"{name}: it is {what}")
        head = FileHead(name, start, decode_text(start).replace("\0", ""))
        # With the user's own patterns, any text is read as a log.
        chosen = next((each for each in FORMATS if (each.binary or not patterns) and each.recognises(head)), None)
        self._reader = (
            chosen(head, step_name) if chosen else LogReader(patterns, step_name=step_name, from_step=from_step)
        )
        self.needs_whole_file = bool(chosen and chosen.needs_whole_file)
        self._decode = None if chosen and chosen.binary else text_decoder()
        # A log reader repairs its own step numbers.
        self._renumber = StepCounter(from_step).renumber if chosen else lambda events: events

    def feed(self, data: bytes) -> list[Event]:
        if self._decode:
            # NULs are no text. They pad a file after a crash, and the letters of UTF-32 and of unmarked UTF-16.
            data = self._decode(data).replace("\0", "").encode()
        try:
            return self._renumber(self._reader.feed(data))
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None

    def close(self) -> list[Event]:
        try:
            return self._renumber(self._reader.close())
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None


def read_file(
    path: Path | str, patterns: Sequence[str] = (), *, step_name: str | None = None, from_step: int | None = None
) -> Iterator[Event]:
    """Yields a file's events. `-` means standard input, and a folder means the TensorBoard files in it."""
    if Path(path).is_dir():
        files = sorted(Path(path).rglob("*tfevents*"))
        if not files:
            raise InputError(f"{path} is a folder with no TensorBoard files; name a file")
        for each in files:
            yield from read_file(each)
        return
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(Path(path).open("rb"))
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            chunk = file.read(CHUNK)
            reader = FileReader(str(path), chunk, patterns, step_name, from_step)
            while chunk:
                yield from reader.feed(chunk)
                chunk = file.read(CHUNK)
            yield from reader.close()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
