"""Reads CSV and TSV files, whether a program or a spreadsheet saved them."""

import csv
import re
from typing import Any

from farm.events import Event, Notice
from farm.readers.base import HEAD_LINES, FileHead, FormatReader
from farm.readers.records import MAX_RECORD, record_event, step_name_among
from farm.series.names import Kind, classify, step_place
from farm.util.errors import InputError

_DELIMITERS = ",;\t|"
_EMPTY = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none"}
_MUST_BE_NUMBERS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_NAME_COLUMNS = ("tag", "name", "metric", "key")


def _split_row(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _find_header(line: str) -> tuple[str, list[str]] | None:
    """Returns the delimiter and the column names, if this line is a header with at least one known name."""
    delimiter = max(_DELIMITERS, key=lambda each: len(_split_row(line, each)))
    names = _split_row(line, delimiter)
    filled = [name for name in names if name]
    if len(filled) < 2 and not (len(names) == 1 and re.fullmatch(r"[\w/]+", names[0])):
        return None
    if any(re.search(r"[:=] *[-\d]|^[-+.,\d]+$|^#", name) for name in filled):
        return None
    known = any(step_place(name) is not None or classify(name)[0] is not Kind.OTHER for name in filled)
    return (delimiter, names) if known else None


def _is_header_of(line: str, next_line: str) -> bool:
    delimiter, names = _find_header(line) or (",", [])
    cells = _split_row(next_line, delimiter)
    return len(cells) == len(names) > 1 and any(cell.replace(".", "").isdigit() for cell in cells)


class TableReader(FormatReader):
    @staticmethod
    def recognises(head: FileHead) -> bool:
        return head.name.endswith((".csv", ".tsv")) or any(map(_is_header_of, head.lines, head.lines[1:]))

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._step_name = step_name
        self._partial_line, self._line, self._open_row = b"", 0, ""
        self._delimiter = ","
        self._names: list[str] = []
        self._step_column: str | None = None
        self._rows = 0
        self._decimal: str | None = None
        self._saw_step = False

    def feed(self, data: bytes) -> list[Event]:
        lines = (self._partial_line + data).splitlines(keepends=True)
        self._partial_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if len(self._partial_line) + len(self._open_row) > MAX_RECORD:
            raise InputError(f"line {self._line + 1} is longer than the limit of {MAX_RECORD:,} bytes")
        return [event for line in lines for event in self._read(line.decode(errors="replace").strip("\r\n"))]

    def close(self) -> list[Event]:
        events = self.feed(b"\n")
        if self._open_row:
            raise InputError("a quoted cell is never closed")
        if not self._names:
            raise InputError("it has no header row with a name such as step or loss")
        return events

    def _read(self, line: str) -> list[Event]:
        self._line += 1
        line, self._open_row = self._open_row + line, ""
        if self._names and line.count('"') % 2 and re.search(rf'(^|[{_DELIMITERS}])"[^"]*(""[^"]*)*$', line):
            # A quoted cell continues on the next line.
            self._open_row = line + " "
            return []
        if not self._rows and (header := _find_header(line)):
            self._take_header(*header)
            return []
        if not self._names:
            if self._line > HEAD_LINES:
                raise InputError(f"its first {HEAD_LINES} lines have no header row with a name such as step or loss")
            return []
        cells = _split_row(line, self._delimiter)
        if cells == self._names or not any(cells) or line.startswith("#"):
            return []
        if any(cells[len(self._names) :]):
            raise InputError(
                f"line {self._line} has {len(cells)} cells under {len(self._names)} names; "
                "with decimal commas, quote the numbers or separate them with semicolons"
            )
        return self._read_row(dict(zip(self._names, cells, strict=False)))

    def _take_header(self, delimiter: str, names: list[str]) -> None:
        duplicate = next((name for name in names if name and names.count(name) > 1), None)
        if duplicate is not None:
            raise InputError(f"line {self._line} has two columns called {duplicate!r}; rename one")
        self._delimiter, self._names = delimiter, names
        self._step_column = step_name_among(names, self._step_name)

    def _read_row(self, row: dict[str, str]) -> list[Event]:
        row.pop("", None)
        lowered = {name.lower(): name for name in row}
        label = next((lowered[name] for name in _NAME_COLUMNS if name in lowered), None)
        if label and "value" in lowered:
            # In a long-format table, one column names the metric and another holds its value.
            name = row.pop(label)
            row[name] = row.pop(lowered["value"])
        record: dict[str, Any] = {name: self._number(name, cell) for name, cell in row.items()}
        if self._step_column and not isinstance(record.get(self._step_column), float):
            if self._saw_step or not any(isinstance(value, float) for value in record.values()):
                return [Notice(message="rows with no step, such as titles and totals, were not read")]
        else:
            self._saw_step = True
        for name, value in record.items():
            if isinstance(value, str) and value.lower() not in _EMPTY and classify(name)[0] in _MUST_BE_NUMBERS:
                raise InputError(f"line {self._line}: {value!r} under {name!r} is not a number")
        self._rows += 1
        return record_event(record, self._step_name, self._line)

    def _number(self, name: str, cell: str) -> float | str:
        """Reads a number as any locale or spreadsheet writes it. Other text is returned unchanged."""
        text = re.sub("[ '\u2019\u00a0\u202f\ufffd]", "", cell).replace("\u2212", "-").removesuffix("%")
        if wrapped := re.fullmatch(r"(?:tensor|np\.\w+)\(([^,()]+).*\)|=\"(.*)\"", text):
            text = wrapped[1] or wrapped[2]
        text = re.sub(r"^\((.*)\)$|^([\d.,]+)-$", lambda negative: "-" + (negative[1] or negative[2]), text)
        if not re.fullmatch(r"[-+]?(?:[\d.,]+(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))", text):
            return cell
        marks = [character for character in text if character in ".,"]
        grouped = _THOUSANDS.fullmatch(text)
        decimal = marks[-1] if marks else None
        if grouped and (name == self._step_column or len(marks) > 1):
            decimal = None
        elif grouped and self._decimal not in (None, decimal):
            # 1,234 is ambiguous, so the decimal mark of the earlier numbers decides.
            decimal = None
        elif marks and not grouped and marks.count(marks[-1]) == 1:
            self._decimal = decimal
        try:
            return float(re.sub("[.,]", lambda mark: "." if mark[0] == decimal else "", text))
        except ValueError:
            return cell
