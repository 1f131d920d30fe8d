"""Parses JSON with plain messages, and turns its objects into rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from farm.events import Event
from farm.readers.base import FileHead
from farm.readers.cells import CellNumbers
from farm.readers.headers import WALL_TIME, downloaded_tag
from farm.readers.record_reader import RecordReader, long_form
from farm.readers.records import step_name_among, unwrapped
from farm.readers.wrappers import wrapped_message
from farm.util.errors import InputError
from farm.util.masking import shorten

MAX_DEPTH = 100
NOT_JSON = ("//", "/*", "#", "```")
"""How comments and code fences begin."""
_LISTS_OF_RECORDS = ("history", "log_history", "metrics")
_NOT_SPACE = re.compile("[^ \t\r\n\ufeff]")
# Python refuses to make an integer of more than 4,300 digits.
_DECODER = json.JSONDecoder(parse_int=float)


def skip_space(text: str, start: int) -> int:
    found = _NOT_SPACE.search(text, start)
    return found.start() if found else len(text)


def parse_value(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the value that begins at `start`, and where it ends. Raises JSONDecodeError if it is not valid."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("{", start, end) + text.count("[", start, end) <= MAX_DEPTH or not _is_too_deep(value):
            return value, end
    except RecursionError:
        pass
    raise InputError(f"its JSON is nested deeper than the limit of {MAX_DEPTH} levels")


def parse_values(text: str) -> Iterator[Any]:
    """Yields values that follow one another, as `jq` prints them or as a script appends them."""
    start = skip_space(text, 0)
    while start < len(text):
        value, end = parse_value(text, start)
        yield value
        start = skip_space(text, end + text.startswith(",", end))


def invalid_json(error: json.JSONDecodeError, lines_before: int) -> InputError:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not after or error.msg.startswith("Unterminated"):
        why = "it may be cut short"
    elif after.startswith(NOT_JSON):
        why = "remove the comment or the code fence"
    elif before.endswith(",") and after.startswith(("}", "]")):
        why = "remove the comma after the last item"
    else:
        why = f"{error.msg} at {shorten(after, 20)!r}"
    return InputError(f"line {lines_before + error.lineno} is not valid JSON: {why}")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, kind) for each in value)


class JsonRecords(RecordReader):
    def __init__(self, head: FileHead, step_name: str | None) -> None:
        super().__init__(step_name, head.named)
        self._tag, self._numbers = downloaded_tag(head), CellNumbers()

    def read_value(self, value: Any, line: int | None = None) -> list[Event]:
        if isinstance(value, list) and len(value) == 3 and type(value[0]) is type(value[1]) is float:
            # TensorBoard's download is a list of these.
            value = {WALL_TIME: value[0], "Step": value[1], self._tag: value[2]}
        if not isinstance(value, dict):
            self.skip(line, "it is no JSON object")
            return []
        record = unwrapped(value)
        if isinstance(record.get("MESSAGE"), list):
            record["MESSAGE"] = wrapped_message(record)
        inner = [each for name in _LISTS_OF_RECORDS if is_list_of(record.get(name), dict) for each in record.pop(name)]
        if (columns := long_form(record, self._named)) and isinstance(record[columns[0]], str):
            metric, number = record.pop(columns[0]), record.pop(columns[1])
            record[metric] = number
        # A value that was saved from a tensor is often a list of one number.
        record = {name: each[0] if isinstance(each, list) and len(each) == 1 else each for name, each in record.items()}
        if texts := {name: each for name, each in record.items() if isinstance(each, str)}:
            record |= self._numbers.read(texts, step_name_among(texts, self._step_name))
        events = self.read(record, line, is_heading=bool(inner))
        return events + [event for each in inner for event in self.read_value(each, line)]

    def close(self) -> list[Event]:
        return super().close() + self._numbers.notices()
