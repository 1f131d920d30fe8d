"""One pipe's bytes as events."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from farm.events import Event, Metrics

_PAIR = re.compile(r"([A-Za-z][\w/.]*)'?\s*[=:]\s*'?([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))")


class LogReader:
    def __init__(
        self,
        patterns: Sequence[str] = (),
        *,
        step_name: str | None = None,
        rank: int | None = None,
        from_step: int | None = None,
        named: Mapping[str, str] | None = None,
    ) -> None:
        self._rest, self._line, self._rank = b"", 0, rank

    def feed(self, data: bytes) -> list[Event]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        events: list[Event] = []
        for line in lines:
            self._line += 1
            values = {name: float(value) for name, value in _PAIR.findall(line.decode(errors="replace"))}
            step = values.pop("step", None)
            if any("loss" in name for name in values):
                number = None if step is None else int(step)
                events.append(Metrics(values=values, step=number, line=self._line, rank=self._rank))
        return events

    def idle(self) -> list[Event]:
        return []

    def close(self) -> list[Event]:
        return self.feed(b"\n")
