"""Reads files that hold one JSON value: trainer_state.json, Megatron-LM's golden values, or plain lists."""

import json
import re
from collections.abc import Iterator
from typing import Any

from farm.events import Event
from farm.readers import json_lines
from farm.readers.base import CHUNK, FileHead, FormatReader
from farm.readers.json_values import (
    NOT_JSON,
    JsonRecords,
    invalid_json,
    is_list_of,
    parse_value,
    parse_values,
    skip_space,
)
from farm.series.names import Kind, classify, words_of
from farm.util.errors import InputError

MAX_BYTES = 256_000_000
_LIST_OF_RECORDS = re.compile(r'\A\s*\[|"log_history"\s*:\s*\[')


class JsonDocumentReader(FormatReader):
    """A list of records is read one record at a time, since it takes many times its size when it is parsed whole."""

    needs_whole_file = True

    @staticmethod
    def recognises(head: FileHead) -> bool:
        if not head.lines or not head.lines[0].startswith(("{", "[")):
            # Read as a log, such a file would give its values without their steps.
            return head.name.endswith(".json") and head.text.lstrip().startswith(NOT_JSON)
        if head.name.endswith(json_lines.SUFFIXES):
            return head.lines[0] in ("{", "[") or (len(head.lines) == 1 and '"log_history"' in head.lines[0])
        if head.first_line_is_json_object():
            # A lone object is a document if it holds whole series. Otherwise it is the first of some JSON Lines.
            marks = ('"log_history"', '"values"', '": [', '":[', '":{"0":')
            return len(head.lines) == 1 and any(mark in head.lines[0] for mark in marks)
        return head.name.endswith(".json") or _is_one_value(head.text.strip())

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        _check_size(head.path.stat().st_size if head.path else 0)
        self._records, self._size = JsonRecords(head, step_name), 0
        self._opening = _opening_of_list(head.text)
        """The text up to the first record, if the records are read one at a time."""
        self._pending = bytearray()
        self._to_skip = len(self._opening.encode())
        self._in_list, self._needs_comma = bool(self._opening), False
        self._lines_read = self._retry_at = 0

    def feed(self, data: bytes) -> list[Event]:
        self._size += len(data)
        _check_size(self._size)
        self._pending += data[self._to_skip :]
        self._to_skip = max(self._to_skip - len(data), 0)
        return self._read_records() if self._in_list and len(self._pending) >= self._retry_at else []

    def close(self) -> list[Event]:
        events = self._read_records() if self._in_list else []
        # What is left is parsed without the records that were read. An empty record keeps their place.
        text = self._opening + "{}" * self._needs_comma + self._pending.decode()
        self._pending.clear()
        try:
            for document in parse_values(text):
                for index, record in enumerate(_records(document)):
                    if index or not self._needs_comma:
                        events += self._records.read_value(record)
                self._needs_comma = False
        except json.JSONDecodeError as error:
            raise invalid_json(error, self._lines_read) from None
        return events + self._records.close()

    def _read_records(self) -> list[Event]:
        text, done = self._pending.decode(), 0
        events: list[Event] = []
        while (start := skip_space(text, done)) < len(text):
            if text[start] == "]" or (self._needs_comma and text[start] != ","):
                self._in_list = False
                break
            try:
                value, end = parse_value(text, skip_space(text, start + self._needs_comma))
            except json.JSONDecodeError:
                break
            if not text.startswith((",", "]"), skip_space(text, end)):
                break
            events += self._records.read_value(value)
            done, self._needs_comma = end, True
        self._lines_read += text.count("\n", 0, done)
        self._pending = bytearray(text[done:].encode())
        # A record that is invalid or very long must not be parsed again for every chunk.
        self._retry_at = 2 * len(self._pending)
        return events


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes for JSON; use JSON Lines")


def _opening_of_list(text: str) -> str:
    found = _LIST_OF_RECORDS.search(text)
    opening = text[: found.end()] if found else ""
    try:
        # This fails if the key belongs to an inner object.
        return opening if opening.strip() == "[" or parse_value(opening.strip() + "]}") else ""
    except json.JSONDecodeError:
        return ""


def _is_one_value(text: str) -> bool:
    """Tells a document from a log that begins with a JSON dump of its settings."""
    try:
        return not text[json.JSONDecoder().raw_decode(text)[1] :]
    except json.JSONDecodeError as error:
        # The first chunk of a long document is valid until near its end.
        return len(text) > CHUNK // 8 and error.pos > len(text) - 1000
    except RecursionError:
        return True
    except ValueError:
        return False


def _records(document: Any) -> Iterator[Any]:
    if isinstance(document, dict):
        document = document.get("log_history", document)
    if not isinstance(document, dict):
        yield from document if isinstance(document, list) else [document]
    elif golden := {name: each for name, each in document.items() if isinstance(each, dict) and "values" in each}:
        yield from _golden_records(golden)
    elif isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        # This is a W&B table, or pandas' `split` layout.
        names = list(map(str, document["columns"]))
        yield from (dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"])
    else:
        yield from _records_of_mapping(document)


def _records_of_mapping(document: dict[str, Any]) -> Iterator[Any]:
    known = [each for name, each in document.items() if classify(name)[0] is not Kind.OTHER]
    lists = {name: each for name, each in document.items() if is_list_of(each, dict)}
    if any(isinstance(each, list | dict) for each in known) and not any(is_list_of(each, dict) for each in known):
        yield from _rows_of_columns(document)
    elif lists:
        # The keys are the splits of one run if training is among them, and otherwise name runs.
        label = "split" if any("train" in words_of(name) or "training" in words_of(name) for name in lists) else "run"
        for name, records in lists.items():
            yield from ({label: name} | record for record in records)
    elif any(classify(name)[0] is Kind.LOSS for name in document):
        yield document
    else:
        yield from _rows_of_columns(document)


def _rows_of_columns(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Reads a list for each metric, as in Keras's history, or a mapping from row numbers, as pandas writes."""
    rows: dict[int, dict[str, Any]] = {}
    for name, column in document.items():
        if isinstance(column, list):
            cells = list(enumerate(column))
        elif isinstance(column, dict) and all(key.isdecimal() and len(key) < 16 for key in column):
            cells = [(int(key), value) for key, value in column.items()]
        else:
            continue
        for row, value in cells:
            rows.setdefault(row, {})[name] = value
    yield from (rows.pop(row) for row in sorted(rows)) if rows else [document]


def _golden_records(golden: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for name, series in golden.items():
        values = series["values"]
        try:
            if isinstance(values, list):
                start, interval = series.get("start_step", 0), series.get("step_interval", 1)
                values = {float(start) + index * float(interval): value for index, value in enumerate(values)}
            for step, value in dict(values).items():
                # Here the text "nan" means that the step was not logged.
                if value != "nan":
                    rows.setdefault(int(step), {"step": float(step)})[name] = value
        except (ValueError, TypeError, OverflowError):
            raise InputError(f"the values of {name!r} are not numbered by step") from None
    return [rows[step] for step in sorted(rows)]
