"""Reads a saved log or metric file, in whichever format it turns out to be."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from farm.events import Event, Notice
from farm.readers.base import CHUNK, SECTION, FileHead, FormatReader, Row
from farm.readers.json_document import JsonDocumentReader
from farm.readers.json_lines import JsonLinesReader
from farm.readers.log import LogReader
from farm.readers.numbering import RowNumbering
from farm.readers.records import MAX_RECORD
from farm.readers.row_store import RowStore
from farm.readers.runs import split_runs
from farm.readers.tables import TableReader
from farm.readers.tensorboard import EventFileReader, run_folder
from farm.util.errors import InputError
from farm.util.text import text_decoder

FORMATS: tuple[type[FormatReader], ...] = (EventFileReader, JsonDocumentReader, JsonLinesReader, TableReader)
"""The first that recognises a file reads it. A file that none recognises is read as a log."""
MAX_LOG_LINE = 64_000_000
"""A file with a longer line is no log, and reading the rest of it would only waste time."""
_SINGLE_BYTE_LINES = re.compile(rb"[ -~]{3}\r?\n[ -~]{3}|loss")
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"BZh9": "compressed with bzip2; only gzip is read",
    b"\xfd7zXZ": "compressed with xz; only gzip is read",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; only gzip is read",
}


def read_start(file: IO[bytes]) -> bytes:
    """Reads enough to recognise a format: at least two whole lines, unless they are longer than a record may be."""
    start = file.read(CHUNK)
    while len(start) < MAX_RECORD + CHUNK and max(start.count(b"\n"), start.count(b"\r")) < 2:
        if not (more := file.read(len(start))):
            break
        start += more
    return start


class FileReader:
    """Chooses a format from `start`, the file's first bytes. The caller must still feed those bytes.

    A log gives its final events. Any other format gives rows, which must still pass through a `RowNumbering`.
    """

    def __init__(
        self,
        name: str,
        start: bytes,
        patterns: Sequence[str] = (),
        step_name: str | None = None,
        from_step: int | None = None,
        *,
        path: Path | None = None,
        named: Collection[str] = (),
    ) -> None:
        self._name = name
        for magic, what in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InputError(f"{name}: it is {what}")
        head = FileHead(name, start, path, named)
        # With the user's own patterns, any text is read as a log.
        chosen = next((each for each in FORMATS if (each.binary or not patterns) and each.recognises(head)), None)
        with _naming(name):
            self._reader = (
                chosen(head, step_name) if chosen else LogReader(patterns, step_name=step_name, from_step=from_step)
            )
        self.is_log = chosen is None
        self.needs_whole_file = bool(chosen and chosen.needs_whole_file)
        self._decode = None if chosen and chosen.binary else text_decoder()
        self._line_bytes = 0
        self._is_utf16 = bool(self._decode) and start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))

    def feed(self, data: bytes) -> list[Event]:
        if isinstance(self._reader, LogReader):
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            self._line_bytes = len(data) - end + (0 if end else self._line_bytes)
            if self._line_bytes > MAX_LOG_LINE:
                line = self._reader.line
                raise InputError(f"{self._name}: line {line} is longer than the limit of {MAX_LOG_LINE:,} bytes")
        if self._is_utf16 and _SINGLE_BYTE_LINES.search(data):
            # Read as UTF-16, those lines would be lost without a trace.
            raise InputError(f"{self._name}: it begins as UTF-16, but text in another encoding was appended to it")
        if self._decode:
            # NULs are no text. They pad a file after a crash, and the letters of UTF-32 and of unmarked UTF-16.
            data = self._decode(data).replace("\0", "").encode()
        with _naming(self._name):
            return self._reader.feed(data)

    def close(self) -> list[Event]:
        with _naming(self._name):
            return self._reader.close()


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


class SavedRun(NamedTuple):
    name: str
    """The file's name. If the file holds several runs, their labels follow, as in `metrics.csv[run=b]`."""
    events: Iterator[Event]


def read_runs(
    path: Path | str,
    patterns: Sequence[str] = (),
    *,
    step_name: str | None = None,
    from_step: int | None = None,
    loss: str | None = None,
    named: Collection[str] = (),
) -> list[SavedRun]:
    """Returns the runs that a file holds. `-` means standard input, and a folder means the TensorBoard files in it."""
    if Path(path).is_dir():
        events = _read_folder(Path(path), named)
    else:
        reader, events = _open(str(path), patterns, step_name, from_step, named)
        if reader.is_log:
            return [SavedRun(str(path), events)]
    store = RowStore(str(path), events)
    runs = split_runs(store, loss)
    saved = []
    for run in runs:
        name, notices = str(path), [*store.notices, *run.notices]
        if len(runs) > 1:
            name += f"[{','.join(f'{column}={text}' for column, text in run.labels.items())}]"
            notices.insert(0, f"the file holds {len(runs)} runs, and each is judged on its own")
        rows = _numbered(name, store.events(run.rows), RowNumbering(from_step, loss))
        saved.append(SavedRun(name, chain([Notice(message=each) for each in notices], rows)))
    return saved


def _numbered(name: str, rows: Iterator[Event], numbering: RowNumbering) -> Iterator[Event]:
    yield from numbering.number(rows)
    numbering.expect_one_run(name)


def read_file(
    path: Path | str, patterns: Sequence[str] = (), *, step_name: str | None = None, from_step: int | None = None
) -> Iterator[Event]:
    """Yields the events of all runs in a file."""
    for run in read_runs(path, patterns, step_name=step_name, from_step=from_step):
        yield from run.events


def _read_folder(folder: Path, named: Collection[str]) -> Iterator[Event]:
    files = sorted(each for each in folder.rglob("*tfevents*") if each.is_file())
    if not files:
        raise InputError(f"{folder} is a folder with no TensorBoard files; name a file")
    for file in files:
        run = run_folder(file)[0]
        labels = {"run": str(run.relative_to(folder)) if run.is_relative_to(folder) else ".", SECTION: file.name}
        for event in _open(str(file), (), None, None, named)[1]:
            if isinstance(event, Row):
                event.labels = labels
            yield event


def _open(
    name: str, patterns: Sequence[str], step_name: str | None, from_step: int | None, named: Collection[str]
) -> tuple[FileReader, Iterator[Event]]:
    chunks = _chunks(name)
    start, path = next(chunks)
    reader = FileReader(name, start, patterns, step_name, from_step, path=path, named=named)

    def events() -> Iterator[Event]:
        for chunk, _ in chain([(start, path)], chunks):
            yield from reader.feed(chunk)
        yield from reader.close()

    return reader, events()


def _chunks(name: str) -> Iterator[tuple[bytes, Path | None]]:
    """Yields a file's bytes, and its path if the same bytes can be read from there."""
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            path = Path(name) if file is raw and name != "-" and Path(name).is_file() else None
            yield read_start(file), path
            while chunk := file.read(CHUNK):
                yield chunk, path
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
