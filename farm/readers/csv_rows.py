"""Runs the csv module over a stream that arrives in chunks, and may pause in the middle of a quoted cell."""

import csv
from collections.abc import Iterator

from farm.readers.records import MAX_RECORD, too_long
from farm.util.errors import InputError
from farm.util.text import strip_terminal_codes


class _Incomplete(Exception):
    """The row goes on in bytes that have not arrived."""


def split_line(line: str, delimiter: str) -> list[str]:
    # The csv module has only this one limit for the whole process, and by default it is 128 KiB.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _text(line: bytes) -> str:
    return strip_terminal_codes(line.decode())


class CsvRows:
    def __init__(self) -> None:
        self.line = 1
        """The number of the line at which the next row begins."""
        self._lines: list[bytes] = []
        self._start = self._end = 0
        self._partial_line = b""
        self._open_bytes = 0
        """The size of a row whose quoted cell is still open. It is not parsed again until another quote arrives."""

    @property
    def next_line(self) -> str | None:
        """The first line of the next row, if it has arrived."""
        return _text(self._lines[self._start]).strip("\r\n") if self._start < len(self._lines) else None

    def feed(self, data: bytes) -> None:
        if len(self._partial_line) > MAX_RECORD:
            raise too_long(self.line)
        if self._open_bytes:
            self._open_bytes = 0 if b'"' in self._partial_line + data else self._open_bytes + len(data)
        if self._open_bytes > MAX_RECORD:
            raise self.unclosed_quote()
        lines = (self._partial_line + data).splitlines(keepends=True)
        self._partial_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        self._lines, self._start = self._lines[self._start :] + lines, 0

    def close(self) -> bool:
        """Returns True if the last line had no line end."""
        unfinished = bool(self._partial_line) and not self._partial_line.endswith(b"\r")
        self.feed(b"\n")
        return unfinished

    def skip_line(self) -> None:
        self._start, self.line = self._start + 1, self.line + 1

    def take(self, delimiter: str) -> list[str] | None:
        """Returns the next row's cells, or None if it is not complete yet."""
        if self._open_bytes:
            return None
        try:
            cells = next(csv.reader(self._source(), delimiter=delimiter, skipinitialspace=True))
            if self._end > self._start + 1:
                # A stray quote would swallow all rows up to the next one, so such a cell must be well formed.
                next(csv.reader(self._source(), delimiter=delimiter, skipinitialspace=True, strict=True))
        except _Incomplete:
            self._open_bytes = sum(map(len, self._lines[self._start :]))
            return None
        except csv.Error:
            raise self.unclosed_quote() from None
        self.line += self._end - self._start
        self._start = self._end
        return [cell.strip() for cell in cells]

    def unclosed_quote(self) -> InputError:
        return InputError(f"line {self.line} opens a quoted cell that is never closed")

    def _source(self) -> Iterator[str]:
        size = 0
        for index in range(self._start, len(self._lines)):
            self._end, line = index + 1, self._lines[index]
            if size + len(line.rstrip(b"\r\n")) > MAX_RECORD:
                raise self.unclosed_quote() if size else too_long(self.line)
            size += len(line)
            yield _text(line)
        raise _Incomplete
