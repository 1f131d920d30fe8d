"""Reads JSON Lines, and logs that begin as JSON Lines and go on with other text."""

import json
import re

from farm.events import Event
from farm.readers.base import FileHead, FormatReader
from farm.readers.json_values import JsonRecords, invalid_json, parse_values
from farm.readers.records import MAX_RECORD, too_long
from farm.util.errors import InputError
from farm.util.text import strip_terminal_codes

SUFFIXES = (".jsonl", ".ndjson")
# A progress bar does not end its line, so a record that is printed to the same file follows it.
_PROGRESS_BAR = re.compile(r'[^{]*(?:it/s|s/it)[^{]{0,400}(?=\{")')


class JsonLinesReader(FormatReader):
    @staticmethod
    def recognises(head: FileHead) -> bool:
        if head.first_line_is_json_object() and (
            head.name.endswith(".json") or all(line.startswith('{"') for line in head.lines[:-1])
        ):
            return True
        return head.name.endswith(SUFFIXES)

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._is_log = not head.name.endswith((*SUFFIXES, ".json"))
        self._records, self._partial_line, self._line = JsonRecords(head, step_name), b"", 0

    def feed(self, data: bytes) -> list[Event]:
        lines = (self._partial_line + data).splitlines(keepends=True)
        self._partial_line = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        events = [event for line in lines for event in self._read(line)]
        if len(self._partial_line.rstrip(b"\r")) > MAX_RECORD:
            raise too_long(self._line + 1)
        return events

    def close(self) -> list[Event]:
        return self._read(self._partial_line, may_be_cut=True) + self._records.close()

    def _read(self, line: bytes, may_be_cut: bool = False) -> list[Event]:
        self._line += 1
        if len(line.rstrip(b"\r\n")) > MAX_RECORD:
            raise too_long(self._line)
        # Files that were joined with `cat` have a byte order mark each.
        text = strip_terminal_codes(line.decode()).strip().lstrip("\ufeff")
        if self._is_log and not text.startswith('{"'):
            return self._records.read_log(line.decode().strip().lstrip("\ufeff").encode() + b"\n", self._line)
        if bar := _PROGRESS_BAR.match(text):
            text = text[bar.end() :]
        if not text.startswith(("{", "[{")):
            if text.strip("[],") and not text.startswith("```"):
                self._records.skip(self._line, "it is no JSON object")
            return []
        try:
            values = [each for value in parse_values(text) for each in (value if isinstance(value, list) else [value])]
        except json.JSONDecodeError as error:
            if not may_be_cut:
                raise invalid_json(error, self._line - 1) from None
            self._records.skip(self._line, "it is cut short")
            return []
        except InputError as error:
            raise InputError(f"line {self._line}: {error}") from None
        return [event for value in values for event in self._records.read_value(value, self._line)]
