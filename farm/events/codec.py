"""Events are stored and sent as JSON Lines, with NaN and Infinity unquoted."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

import farm.events
from farm.events.core import Event

TYPES: dict[str, type[Event]] = {
    name: member
    for entry in pkgutil.iter_modules(farm.events.__path__)
    if entry.name != "codec"
    for name, member in vars(importlib.import_module(f"farm.events.{entry.name}")).items()
    if isinstance(member, type) and issubclass(member, Event)
}
_FIELDS = {kind: [(field.name, field.default) for field in fields(kind)] for kind in TYPES.values()}


def encode(events: Iterable[Event]) -> bytes:
    lines = []
    for event in events:
        record: dict[str, Any] = {"type": type(event).__name__}
        for name, default in _FIELDS[type(event)]:
            value = getattr(event, name)
            if value is not default:
                record[name] = value
        lines.append(to_json(record, inf_nan_mode="constants"))
    lines.append(b"")
    return b"\n".join(lines)


def decode(data: bytes) -> list[Event]:
    """Reads whole lines that `encode` wrote."""
    records = from_json(b"[" + data.rstrip(b"\n").replace(b"\n", b",") + b"]")
    return [TYPES[record.pop("type")](**record) for record in records]


def read_events(path: Path) -> Iterator[Event]:
    """Reads a stage's event file, leaving out a last line that is still being written."""
    with path.open("rb") as file:
        while lines := file.readlines(1 << 20):
            yield from decode(b"".join(line for line in lines if line.endswith(b"\n")))
