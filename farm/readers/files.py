"""Reads a saved file of any kind."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from farm.events import Event, Metrics
from farm.readers.log import LogReader


def read_file(path: Path | str, patterns: Sequence[str] = (), **same: Any) -> Iterator[Event]:
    data = Path(path).read_bytes()
    if str(path).endswith(".json"):
        rows: dict[int, dict[str, float]] = {}
        for name, series in json.loads(data).items():
            for step, value in series["values"].items():
                if value != "nan":
                    rows.setdefault(int(step), {})[name] = float(value)
        yield from (Metrics(step=step, values=rows[step], source="file") for step in sorted(rows))
        return
    reader = LogReader(patterns, **same)
    yield from reader.feed(data)
    yield from reader.close()
