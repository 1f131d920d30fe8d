"""CSV, as programs and spreadsheets save it."""

from __future__ import annotations

import csv
import re
from typing import Any

from farm.events import Event, Notice
from farm.readers.records import MAX_RECORD, record_event, step_name_among
from farm.series.names import Kind, classify, step_place
from farm.util.errors import InputError

HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"
_EMPTY = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
_JUDGED = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_NAME_COLUMNS = ("tag", "name", "metric", "key")


def split_row(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def find_header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if this line is a row of names that mean something."""
    delimiter = max(_DELIMITERS, key=lambda each: len(split_row(line, each)))
    names = split_row(line, delimiter)
    filled = [name for name in names if name]
    if len(filled) < 2 and not (len(names) == 1 and re.fullmatch(r"[\w/]+", names[0])):
        return None
    if any(re.search(r"[:=] *[-\d]|^[-+.,\d]+$|^#", name) for name in filled):
        return None
    known = any(step_place(name) is not None or classify(name)[0] is not Kind.OTHER for name in filled)
    return (delimiter, names) if known else None


class TableReader:
    def __init__(self, step_name: str | None) -> None:
        self._step_name = step_name
        self._rest, self._line, self._row = b"", 0, ""
        self._delimiter = ","
        self._names: list[str] = []
        self._step_column: str | None = None
        self._rows = 0
        self._decimal: str | None = None
        self._stepped = False

    def feed(self, data: bytes) -> list[Event]:
        lines = (self._rest + data).splitlines(keepends=True)
        self._rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if len(self._rest) + len(self._row) > MAX_RECORD:
            raise InputError(f"line {self._line + 1} is longer than the limit of {MAX_RECORD:,} bytes")
        return [event for line in lines for event in self._read(line.decode(errors="replace").strip("\r\n"))]

    def close(self) -> list[Event]:
        events = self.feed(b"\n")
        if self._row:
            raise InputError("a quoted cell is never closed")
        if not self._names:
            raise InputError("it has no header row with a name such as step or loss")
        return events

    def _read(self, line: str) -> list[Event]:
        self._line += 1
        line, self._row = self._row + line, ""
        if self._names and line.count('"') % 2 and re.search(rf'(^|[{_DELIMITERS}])"[^"]*(""[^"]*)*$', line):
            self._row = line + " "
            return []
        if not self._rows and (header := find_header(line)):
            self._take_header(*header)
            return []
        if not self._names:
            if self._line > HEADER_WITHIN:
                raise InputError(f"its first {HEADER_WITHIN} lines have no header row with a name such as step or loss")
            return []
        cells = split_row(line, self._delimiter)
        if cells == self._names or not any(cells) or line.startswith("#"):
            return []
        if any(cells[len(self._names) :]):
            raise InputError(
                f"line {self._line} has {len(cells)} cells under {len(self._names)} names; "
                "with decimal commas, quote the numbers or separate them with semicolons"
            )
        return self._read_row(dict(zip(self._names, cells, strict=False)))

    def _take_header(self, delimiter: str, names: list[str]) -> None:
        twice = next((name for name in names if name and names.count(name) > 1), None)
        if twice is not None:
            raise InputError(f"line {self._line} has two columns called {twice!r}; rename one")
        self._delimiter, self._names = delimiter, names
        self._step_column = step_name_among(names, self._step_name)

    def _read_row(self, row: dict[str, str]) -> list[Event]:
        row.pop("", None)
        lowered = {name.lower(): name for name in row}
        label = next((lowered[name] for name in _NAME_COLUMNS if name in lowered), None)
        if label and "value" in lowered:
            name = row.pop(label)
            row[name] = row.pop(lowered["value"])
        record: dict[str, Any] = {name: self._number(name, cell) for name, cell in row.items()}
        if self._step_column and not isinstance(record.get(self._step_column), float):
            if self._stepped or not any(isinstance(value, float) for value in record.values()):
                return [Notice(message="rows with no step, such as titles and totals, were not read")]
        else:
            self._stepped = True
        for name, value in record.items():
            if isinstance(value, str) and value.lower() not in _EMPTY and classify(name)[0] in _JUDGED:
                raise InputError(f"line {self._line}: {value!r} under {name!r} is not a number")
        self._rows += 1
        return record_event(record, self._step_name, self._line)

    def _number(self, name: str, cell: str) -> float | str:
        text = re.sub("[ '\u2019\u00a0\u202f\ufffd]", "", cell).replace("\u2212", "-").removesuffix("%")
        if wrapped := re.fullmatch(r"(?:tensor|np\.\w+)\(([^,()]+).*\)|=\"(.*)\"", text):
            text = wrapped[1] or wrapped[2]
        text = re.sub(r"^\((.*)\)$|^([\d.,]+)-$", lambda negative: "-" + (negative[1] or negative[2]), text)
        if not re.fullmatch(r"[-+]?(?:[\d.,]+(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))", text):
            return cell
        marks = [character for character in text if character in ".,"]
        grouped = _GROUPED.fullmatch(text)
        decimal = marks[-1] if marks else None
        if grouped and (name == self._step_column or len(marks) > 1):
            decimal = None
        elif grouped and self._decimal not in (None, decimal):
            # Whether 1,234 is about one or over a thousand follows from the numbers before it.
            decimal = None
        elif marks and not grouped and marks.count(marks[-1]) == 1:
            self._decimal = decimal
        try:
            return float(
                "".join("." if each == decimal else each for each in text if each not in ".," or each == decimal)
            )
        except ValueError:
            return cell
