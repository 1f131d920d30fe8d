"""Reads JSON Lines, and logs that begin as JSON Lines and go on with other text."""

import codecs
import json

from farm.events import Event, Metrics, Notice
from farm.readers.base import FileHead, FormatReader
from farm.readers.log import LogReader
from farm.readers.records import MAX_RECORD, JsonRecords
from farm.util.errors import InputError


class JsonLinesReader(FormatReader):
    @staticmethod
    def recognises(head: FileHead) -> bool:
        if head.first_line_is_json_object() and (
            head.name.endswith(".json") or all(line.startswith('{"') for line in head.lines[:-1])
        ):
            return True
        return head.name.endswith((".jsonl", ".ndjson"))

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._log = None if head.name.endswith((".jsonl", ".ndjson", ".json")) else LogReader(step_name=step_name)
        self._records, self._partial_line, self._line = JsonRecords(step_name), b"", 0

    def feed(self, data: bytes) -> list[Event]:
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[: MAX_RECORD + 1]
        return [event for line in lines for piece in line.rstrip(b"\r").split(b"\r") for event in self._read(piece)]

    def close(self) -> list[Event]:
        try:
            return self.feed(b"\n")
        except InputError:
            return [Notice(message=f"the last line, {self._line}, is cut short and was not read")]

    def _read(self, line: bytes) -> list[Event]:
        self._line += 1
        line = line.strip().removeprefix(codecs.BOM_UTF8)
        if len(line) > MAX_RECORD:
            raise InputError(f"line {self._line} is longer than the limit of {MAX_RECORD:,} bytes")
        if self._log and not line.startswith(b'{"'):
            events = self._log.feed(line + b"\n")
            for event in events:
                event.line = self._line
                if isinstance(event, Metrics):
                    event.source = "file"
            return events
        if not line.startswith(b"{"):
            return []
        try:
            return self._records.read(json.loads(line.decode(errors="replace").rstrip(",")), self._line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {self._line} is not valid JSON: {error}") from None
