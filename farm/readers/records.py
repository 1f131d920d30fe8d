"""Metric records: a mapping of names to values, from JSON, a table or `wandb.log`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from farm.channel import numbers
from farm.events import Event, Metrics, Notice
from farm.events.core import Source
from farm.series.names import HELD_OUT, Kind, classify, step_place
from farm.util.errors import InputError

MAX_STEP = 2**53
MAX_RECORD = 4_000_000
SPLIT_NAMES = ("split", "phase", "mode", "stage")
_NAN_TOGETHER = (Kind.LOSS, Kind.GRAD_NORM)
_ALWAYS, _MAX_LAYOUTS = 3, 1000


def step_name_among(names: Any, step_name: str | None) -> str | None:
    if step_name is not None:
        return step_name if step_name in names else None
    # W&B's `_step` counts calls, so any other name for the step is better.
    places = {name: place + 100 * name.startswith("_") for name in names if (place := step_place(name)) is not None}
    return min(places, key=places.__getitem__, default="steps" if "steps" in names else None)


def held_out_name(name: str) -> str:
    return name if classify(name)[0] in (Kind.EVAL, Kind.EVAL_LOSS, Kind.EPOCH) else f"eval/{name}"


def _unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(record.get("metrics"), dict):
        return record
    return {name: value for name, value in record.items() if name != "metrics"} | dict(record["metrics"])


def record_event(
    record: dict[str, Any], step_name: str | None, line: int | None, source: Source = "file"
) -> list[Event]:
    record = _unwrapped(record)
    values = {name.strip(): value for name, value in numbers(record).items()}
    step = values.pop(step_name_among(values, step_name) or "", -1.0)
    rank = values.pop("rank", -1.0)
    values = {name: value for name, value in values.items() if not name.startswith("_")}
    if any(str(record.get(name)).lower() in HELD_OUT for name in SPLIT_NAMES):
        values = {held_out_name(name): value for name, value in values.items()}
    if not values:
        return []
    return [
        Metrics(
            values=values,
            step=int(step) if 0 <= step <= MAX_STEP else None,
            rank=int(rank) if 0 <= rank < 1e6 else None,
            source=source,
            line=line,
        ),
    ]


class JsonRecords:
    """Some writers turn NaN into null, and others an empty cell. It is NaN where such records always had a loss."""

    def __init__(self, step_name: str | None) -> None:
        self._step_name = step_name
        self._numbers: dict[frozenset[str], float] = {}

    def _count(self, layout: frozenset[str]) -> float:
        """What is made from the loss, such as a perplexity, turns null with it."""
        if layout in self._numbers:
            return self._numbers[layout]
        return max((count for wider, count in self._numbers.items() if wider > layout), default=0)

    def read(self, record: dict[str, Any], line: int | None = None) -> list[Event]:
        record, notices = _unwrapped(record), list[Event]()
        kinds = {name: classify(name)[0] for name in record}
        company = [name for name, kind in kinds.items() if record[name] is not None and kind not in _NAN_TOGETHER]
        if len(self._numbers) > _MAX_LAYOUTS:
            self._numbers.clear()
        for name in [name for name, kind in kinds.items() if kind is Kind.LOSS]:
            layout = frozenset((name, *company))
            if record[name] is not None:
                self._numbers[layout] = self._numbers.get(layout, 0) + 1
            elif self._count(layout) >= _ALWAYS:
                record[name] = math.nan
                notices.append(Notice(message=f"a null {name} was taken as NaN, since the records before it had one"))
            else:
                self._numbers[layout] = -math.inf
                doubt = f"a null {name} was taken as not logged, though some JSON writers turn NaN into null"
                notices.append(Notice(message=doubt))
        return notices + record_event(record, self._step_name, line)


class JsonLinesReader:
    def __init__(self, step_name: str | None, read_text: Callable[[bytes], list[Event]] | None = None) -> None:
        """`read_text` takes the lines that are not JSON, in a log that only began as JSON Lines."""
        self._read_text = read_text
        self._records, self._rest, self._line = JsonRecords(step_name), b"", 0

    def feed(self, data: bytes) -> list[Event]:
        *lines, rest = (self._rest + data).replace(b"\r\n", b"\n").split(b"\n")
        self._rest = rest[: MAX_RECORD + 1]
        return [event for line in lines for piece in self._pieces(line) for event in self._read(piece)]

    def close(self) -> list[Event]:
        try:
            return self.feed(b"\n")
        except InputError:
            return [Notice(message=f"the last line, {self._line}, is cut short and was not read")]

    def _pieces(self, line: bytes) -> Iterator[bytes]:
        for piece in line.rstrip(b"\r").split(b"\r"):
            self._line += 1
            yield piece.strip().removeprefix(b"\xef\xbb\xbf")

    def _read(self, line: bytes) -> list[Event]:
        if len(line) > MAX_RECORD:
            raise InputError(f"line {self._line} is longer than the limit of {MAX_RECORD:,} bytes")
        if self._read_text and not line.startswith(b'{"'):
            events = self._read_text(line + b"\n")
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
