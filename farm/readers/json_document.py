"""Reads files that hold one JSON value: trainer_state.json, Megatron-LM's golden values, or plain lists."""

import json
from typing import Any

from farm.events import Event
from farm.readers.base import CHUNK, FileHead, FormatReader
from farm.readers.records import JsonRecords
from farm.util.errors import InputError

MAX_BYTES = 256_000_000


class JsonDocumentReader(FormatReader):
    needs_whole_file = True

    @staticmethod
    def recognises(head: FileHead) -> bool:
        if head.first_line_is_json_object():
            # A lone object is a document if it holds whole series. Otherwise it is the first of some JSON Lines.
            marks = ('"log_history"', '"values"', '": [', '":[')
            return len(head.lines) == 1 and any(mark in head.lines[0] for mark in marks)
        opens_bracket = bool(head.lines) and head.lines[0].startswith(("{", "["))
        return opens_bracket and (head.name.endswith(".json") or _is_one_value(head.text.strip()))

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._reader, self._data = JsonRecords(step_name), bytearray()

    def feed(self, data: bytes) -> list[Event]:
        self._data += data
        if len(self._data) > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes for JSON; use JSON Lines")
        return []

    def close(self) -> list[Event]:
        try:
            records = _records(json.loads(self._data.decode(errors="replace")))
            return [event for record in records for event in self._reader.read(record)]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"it is not valid JSON of a known layout: {error}") from None


def _is_one_value(text: str) -> bool:
    """Tells a document from a log that begins with a JSON dump of its settings."""
    try:
        return not text[json.JSONDecoder().raw_decode(text)[1] :]
    except json.JSONDecodeError as error:
        # The first chunk of a long document is valid until near its end.
        return len(text) > CHUNK // 8 and error.pos > len(text) - 1000
    except (ValueError, RecursionError):
        return False


def _records(document: Any) -> list[dict[str, Any]]:
    if isinstance(document, dict):
        document = document.get("log_history", document)
    if isinstance(document, list):
        return [record for record in document if isinstance(record, dict)]
    if not isinstance(document, dict):
        raise ValueError("expected a list or a mapping")
    golden = {name: each for name, each in document.items() if isinstance(each, dict) and "values" in each}
    if golden:
        return _golden_records(golden)
    columns = {name: each for name, each in document.items() if isinstance(each, list)}
    if not columns:
        return [document]
    length = max(map(len, columns.values()))
    return [{name: each[row] for name, each in columns.items() if row < len(each)} for row in range(length)]


def _golden_records(golden: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for name, series in golden.items():
        values = series["values"]
        if isinstance(values, list):
            start, interval = series.get("start_step", 0), series.get("step_interval", 1)
            values = {start + index * interval: value for index, value in enumerate(values)}
        for step, value in dict(values).items():
            # Here the text "nan" means that the step was not logged.
            if value != "nan":
                rows.setdefault(int(step), {"step": int(step)})[name] = value
    return [rows[step] for step in sorted(rows)]
