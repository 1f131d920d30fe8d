"""Reads the table of `| name | value |` rows that Stable-Baselines3 and OpenAI's baselines print for each step."""

import re

from farm.events import Event
from farm.readers.records import record_event
from farm.series.names import Kind, classify
from farm.util.text import decode_text

_BORDER = re.compile(rb"-{8,}\s*$")
_ROW = re.compile(rb"\| (?P<indent> *)(?P<name>[^|\s][^|]*?) +\| +(?P<value>[^|]*?) *\|\s*$")
_RESULTS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.EVAL, Kind.REWARD)
_MAX_ROWS = 1000


class BoxedTable:
    def __init__(self, step_name: str | None, rank: int | None) -> None:
        self._step_name, self._rank = step_name, rank
        self._rows: dict[str, str] | None = None
        """None outside a table."""
        self._section = ""

    def read(self, line: bytes, number: int) -> list[Event] | None:
        """Returns a table's metrics at its lower border, and None for a line that is not part of a table."""
        if line.startswith(b"--") and _BORDER.match(line):
            rows, self._rows, self._section = self._rows, {}, ""
            return self._events(rows, number) if rows else None
        row = _ROW.match(line) if self._rows is not None and len(line) < 300 else None
        if row is None or self._rows is None or len(self._rows) > _MAX_ROWS or re.search(b"[:=]", row["name"]):
            self._rows = None
            return None
        name = decode_text(row["name"])
        if name.endswith("/"):
            self._section = name
        else:
            # These tables never separate thousands, so a comma is a decimal comma.
            self._rows[self._section + name if row["indent"] else name] = decode_text(row["value"]).replace(",", ".")
        return []

    def _events(self, rows: dict[str, str], number: int) -> list[Event]:
        # Scripts print their settings in such tables too.
        if not any(classify(name)[0] in _RESULTS for name in rows):
            return []
        events = record_event(dict(rows), self._step_name, number, source="log")
        for event in events:
            event.rank = self._rank
        return events
