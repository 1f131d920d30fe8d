"""Reads CSV and TSV files, whether a program, a tracker or a spreadsheet saved them."""

import math
import re
from collections import Counter
from typing import Any

from farm.events import Event, Notice
from farm.readers.base import HEAD_LINES, SECTION, FileHead, FormatReader
from farm.readers.cells import CellNumbers, is_empty, number_text
from farm.readers.csv_rows import CsvRows, split_line
from farm.readers.headers import (
    MAX_COLUMNS,
    WALL_TIME,
    Header,
    downloaded_tag,
    find_header,
    has_values,
    is_metric,
    wandb_columns,
)
from farm.readers.record_reader import RecordReader, long_form
from farm.readers.records import MESSAGE_NAMES, step_name_among
from farm.readers.split_numbers import ADVICE, SplitNumbers
from farm.util.errors import InputError

_SUFFIXES = (".csv", ".tsv")
# The rule under a Markdown table's header, and the fence around pasted text.
_DECORATION = re.compile(r"```\w*|[-=|:+ ]*(---|===)[-=|:+ ]*")
# A spreadsheet's errors, such as #NUM!, begin as a comment does.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)
_NUMERIC_CELL = re.compile(r'(^|[,;\t| ])"?-?\d[\d.]*"?([,;\t| ]|$)')
_LOGGED_VALUE = re.compile(r"(loss|reward)\w*['\"]*[:= ] *['\"]*[-\d]", re.IGNORECASE)


def _is_header_of(line: str, next_line: str, head: FileHead) -> bool:
    header = find_header(line, head.named, spaces=line.startswith("#"))
    # A log may print its settings as a table of names and values.
    if header is None or not any(is_metric(name, head.named) for name in header.names):
        return False
    cells = split_line(next_line, header.delimiter)
    if header.delimiter == " ":
        return len(cells) == len(header.names) > 1 and all(map(number_text, cells))
    return len(cells) == len(header.names) > 1 and any(cell.replace(".", "").isdigit() for cell in cells)


class TableReader(FormatReader):
    @staticmethod
    def recognises(head: FileHead) -> bool:
        pairs = zip(head.lines, head.lines[1:], strict=False)
        if any(_is_header_of(line, next_line, head) for line, next_line in pairs):
            return True
        if not head.name.endswith(_SUFFIXES):
            return False
        # Without a header, the file may be a log that was saved under this name.
        return any(find_header(line, head.named) for line in head.lines) or not _LOGGED_VALUE.search(head.text)

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._head, self._step_name = head, step_name
        self._rows, self._numbers = CsvRows(), CellNumbers()
        self._records = RecordReader(step_name, head.named)
        self._header: Header | None = None
        self._header_line = ""
        self._problem = ""
        """What is wrong with the header. It is no error yet, since the line may be a title above the real one."""
        self._step_column: str | None = None
        self._long_form: tuple[str, str] | None = None
        self._split_numbers = SplitNumbers([], None, None)
        self._runs: dict[str, dict[str, str]] = {}
        self._shared_columns: list[str] = []
        self._section = 0
        self._last_row: dict[str, str] = {}
        self._total_is_label = False
        self._has_rows = self._has_steps = self._has_short_rows = self._is_unfinished = self._has_means = False

    def feed(self, data: bytes) -> list[Event]:
        self._rows.feed(data)
        return self._read_rows()

    def close(self) -> list[Event]:
        self._is_unfinished = self._rows.close()
        events = self._read_rows()
        if self._rows.next_line is not None:
            raise self._rows.unclosed_quote()
        if self._problem or not self._header:
            raise InputError(self._problem or "it has no header row with a name such as step or loss")
        self._split_numbers.close()
        if self._has_means:
            events.append(Notice(message="its values are W&B's means over several runs or steps, which may hide one"))
        return events + self._records.close() + self._numbers.notices()

    def _read_rows(self) -> list[Event]:
        events: list[Event] = []
        while (text := self._rows.next_line) is not None:
            line = self._rows.line
            if not text.strip() or _DECORATION.fullmatch(text[:200]) or self._took_header(text, line):
                self._rows.skip_line()
            elif self._header is None or _COMMENT.match(text):
                if self._header is None and line > HEAD_LINES:
                    raise InputError(f"its first {HEAD_LINES} lines have no header with a name such as step or loss")
                if self._header or sum(bool(number_text(cell)) for cell in re.split("[,;\t]", text, maxsplit=9)) > 1:
                    self._records.skip(line, "a comment" if self._header else "it is above the header")
                self._rows.skip_line()
            elif (cells := self._rows.take(self._header.delimiter)) is None:
                break
            elif any(cells):
                events += self._read_row(self._header.names, cells, line)
        return events

    def _took_header(self, text: str, line: int) -> bool:
        """A header may follow a title that looked like one, or come again where a script appended another table."""
        if self._has_rows and _NUMERIC_CELL.search(text) and " - " not in text and text != self._header_line:
            return False
        spaces = text.startswith("#") or (self._header is None and self._head.name.endswith(_SUFFIXES))
        if (header := find_header(text, self._head.named, spaces=spaces)) is None:
            return False
        step_column = step_name_among(header.names, self._step_name)
        if self._header and header != self._header:
            is_wider = len(header.names) >= max(len(self._header.names), 2) or self._header.delimiter == " "
            is_prose = header.delimiter == " " != self._header.delimiter
            has_log = any(name.lower() in MESSAGE_NAMES for name in self._header.names)
            follows_title = is_wider and not (self._has_rows or self._step_column or has_log)
            may_be_row = has_values(header.names) and len(header.names) == len(self._header.names)
            if is_prose or may_be_row or not (step_column or follows_title):
                return False
        if len(header.names) > MAX_COLUMNS:
            raise InputError(f"line {line} has {len(header.names):,} columns, and the limit is {MAX_COLUMNS:,}")
        twice = next((name for name, count in Counter(header.names).items() if name and count > 1), None)
        self._problem = f"line {line} has two columns called {twice!r}; rename one" if twice else ""
        if not self._has_rows:
            self._numbers = CellNumbers(header.delimiter)
        self._long_form = long_form(header.names, self._head.named)
        if header != self._header:
            self._split_numbers.close()
            names = header.names if header.delimiter == "," else []
            self._split_numbers = SplitNumbers(names, step_column, self._long_form[1] if self._long_form else None)
        self._header, self._header_line, self._step_column, self._section = header, text, step_column, line
        self._runs = wandb_columns(header.names, self._head.named)
        self._shared_columns = [name for name in header.names if name and " - " not in name]
        return True

    def _read_row(self, names: list[str], cells: list[str], line: int) -> list[Event]:
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        if reason := self._reason_to_skip(row, len(cells) < len(names)):
            self._records.skip(line, reason)
            return []
        if self._problem:
            raise InputError(self._problem)
        if any(cells[len(names) :]):
            raise InputError(f"line {line} has {len(cells)} cells under {len(names)} names; {ADVICE}")
        self._split_numbers.read(row, line)
        self._has_rows, self._last_row = True, dict(row)
        if self._step_column and not self._has_steps and not is_empty(row.get(self._step_column, "")):
            self._records.mention(line, f"the {self._step_column} is not a number, so the row was counted instead")
        if self._long_form and (metric := row.pop(self._long_form[0], "")):
            row[metric] = row.pop(self._long_form[1], "")
        elif WALL_TIME in row and "Value" in row:
            row[downloaded_tag(self._head)] = row.pop("Value")
        try:
            record: dict[str, Any] = row | self._numbers.read(row, self._step_column)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        labels = {SECTION: str(self._section)}
        if not self._runs:
            return self._records.read(record, line, labels)
        events: list[Event] = []
        shared = {name: record.get(name, "") for name in self._shared_columns}
        for run, columns in self._runs.items():
            if own := {metric: record[name] for metric, name in columns.items() if not is_empty(row.get(name, ""))}:
                self._has_means |= any(row.get(f"{name}__MIN") != row.get(f"{name}__MAX") for name in columns.values())
                events += self._records.read(shared | own, line, labels | {"run": run})
        if not events:
            self._records.skip(line, "it has no values")
        return events

    def _reason_to_skip(self, row: dict[str, str], is_short: bool) -> str:
        if is_short and self._is_unfinished and self._has_rows and not self._has_short_rows:
            return "it is cut short"
        if self._is_total(row):
            return "it is a total"
        if self._step_column and number_text(row.get(self._step_column, "")):
            self._has_steps = True
        elif self._step_column and self._has_steps and not is_empty(row.get(self._step_column, "")):
            return "it has no step"
        elif not any(map(number_text, row.values())) and not self._records.has_message(row):
            return "it has no numbers"
        elif self._step_column and self._has_steps and not self._records.has_message(row):
            return "it has no step"
        self._has_short_rows |= is_short
        return ""

    def _is_total(self, row: dict[str, str]) -> bool:
        """A spreadsheet's row of totals sums the steps too, and so would pass for a much later step."""
        name, first = next(iter(row.items()), ("", ""))
        if self._total_is_label or self._long_form or name == self._step_column or not _TOTAL.fullmatch(first):
            return False
        step, last = (self._numbers.read(each, self._step_column) for each in (row, self._last_row))
        column = self._step_column or ""
        # A run or a group of that name begins at a step that the table has already reached.
        self._total_is_label = name not in last and not step.get(column, 0) > last.get(column, math.inf)
        return not self._total_is_label
