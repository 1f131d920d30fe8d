"""Reads a saved file of any kind. Its content decides the kind."""

from __future__ import annotations

import codecs
import gzip
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from farm.events import Event
from farm.readers.documents import JsonDocumentReader
from farm.readers.log import LogReader
from farm.readers.records import JsonLinesReader
from farm.readers.steps import StepNumbers
from farm.readers.tables import HEADER_WITHIN, TableReader, find_header, split_row
from farm.readers.tensorboard import EventFileReader, is_event_file
from farm.util.errors import InputError
from farm.util.text import wide_encoding

CHUNK = 1 << 17
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"BZh9": "compressed with bzip2; only gzip is read",
    b"\xfd7zXZ": "compressed with xz; only gzip is read",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; only gzip is read",
}


class Reader(Protocol):
    def feed(self, data: bytes) -> list[Event]: ...

    def close(self) -> list[Event]: ...


class FileReader:
    """`start` is the file's first bytes, which are fed too."""

    def __init__(
        self,
        name: str,
        start: bytes,
        patterns: Sequence[str] = (),
        step_name: str | None = None,
        from_step: int | None = None,
    ) -> None:
        self._name = name
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise InputError(f"{name}: it is {what}")
        encoding = None if is_event_file(start) else wide_encoding(start)
        self._decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
        self._at_start = True
        self._steps = StepNumbers(from_step)
        text = start.decode(encoding or "utf-8-sig", "replace")
        self.inner: Reader
        if is_event_file(start):
            self.inner = EventFileReader()
        else:
            reader = None if patterns else _structured_reader(name.lower().removesuffix(".gz"), text, step_name)
            self.inner = reader or LogReader(patterns, step_name=step_name, from_step=from_step)

    def feed(self, data: bytes) -> list[Event]:
        if self._decoder:
            data = self._decoder.decode(data).encode()
        if self._at_start:
            data, self._at_start = data.removeprefix(codecs.BOM_UTF8), False
        try:
            return self._renumbered(self.inner.feed(data))
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None

    def _renumbered(self, events: list[Event]) -> list[Event]:
        return events if isinstance(self.inner, LogReader) else self._steps.renumber(events)

    def close(self) -> list[Event]:
        try:
            return self._renumbered(self.inner.close())
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None


def _structured_reader(name: str, text: str, step_name: str | None) -> Reader | None:
    lines = [line.strip() for line in text.splitlines()[:HEADER_WITHIN] if line.strip()]
    first = lines[0] if lines else ""
    if first.startswith("{") and _is_json(first):
        is_document = len(lines) == 1 and any(mark in first for mark in ('"log_history"', '"values"', '": [', '":['))
        if is_document:
            return JsonDocumentReader(step_name)
        if name.endswith((".jsonl", ".ndjson", ".json")):
            return JsonLinesReader(step_name)
        if all(line.startswith('{"') for line in lines[:-1]):
            return JsonLinesReader(step_name, LogReader(step_name=step_name).feed)
    elif first.startswith(("{", "[")) and (name.endswith(".json") or _opens_json(text)):
        return JsonDocumentReader(step_name)
    if name.endswith((".jsonl", ".ndjson")):
        return JsonLinesReader(step_name)
    if name.endswith((".csv", ".tsv")) or any(map(_heads, lines, lines[1:])):
        return TableReader(step_name)
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _opens_json(text: str) -> bool:
    """A log may begin with a JSON dump of its settings; a document has nothing after its value."""
    text = text.strip()
    try:
        return not text[json.JSONDecoder().raw_decode(text)[1] :]
    except json.JSONDecodeError as error:
        return len(text) > CHUNK // 8 and error.pos > len(text) - 1000
    except (ValueError, RecursionError):
        return False


def _heads(line: str, following: str) -> bool:
    header = find_header(line)
    if header is None or len(header[1]) < 2:
        return False
    cells = split_row(following, header[0])
    return len(cells) == len(header[1]) and any(cell.replace(".", "").isdigit() for cell in cells)


def read_file(
    path: Path | str, patterns: Sequence[str] = (), *, step_name: str | None = None, from_step: int | None = None
) -> Iterator[Event]:
    """`-` is standard input, and a folder stands for the TensorBoard files in it."""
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
