"""Copies a stage's output into its log, and parses it for metrics."""

import os
import time
from pathlib import Path

from farm.events import Event, Metrics, Notice, Sync
from farm.readers.log import MAX_LINE, LogReader
from farm.runner.masking import Masker
from farm.runner.messages import AttemptSpec

MAX_LOG_BYTES = 256 << 20
_TAIL = 64 << 10
_READ = 64 << 10


class Log:
    """Keeps the first MAX_LOG_BYTES and the end. What lies between is still read for metrics."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._size = 0
        self.line = 1
        self._tail = b""

    @property
    def full(self) -> bool:
        return self._size > MAX_LOG_BYTES

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL:]
        if not self.full:
            self._size += len(data)
            self.line += data.count(b"\n")
            self._file.write(data)
            self._file.flush()

    def close(self) -> None:
        with self._file:
            if self.full:
                self._file.write(b"\n[farm: the log is cut here, and its end follows]\n" + self._tail)


class Pipe:
    def __init__(self, descriptor: int, log: Log, spec: AttemptSpec, rank: int | None) -> None:
        self.descriptor, self._log = descriptor, log
        stage = spec.stage
        self._reader = LogReader(
            stage.patterns, step_name=stage.info.series.get("step"), rank=rank, from_step=stage.info.from_step
        )
        self._masker = Masker.of(spec)
        self._prefix = b"[rank%d] " % rank if rank is not None and (stage.processes or 1) > 1 else b""
        self._node = spec.node_rank
        self._partial = b""
        self._tail = b""
        self.size = 0
        self.closed = False
        self.last_output_at: float | None = None
        """Set while the reader holds back a line, which it gives up after a short silence."""

    def read(self) -> list[Event] | None:
        """Returns None if there is nothing to read yet."""
        try:
            data = os.read(self.descriptor, _READ)
        except BlockingIOError:
            return None
        if not data:
            return self.close()
        events = self._log_and_parse(self._masker.stream(data))
        # While the masker has the line's last bytes, the reader must not take the rest for a whole line.
        self.last_output_at = time.monotonic() if self._reader.holds_back and not self._masker.holds_back else None
        return events

    def output_since(self, size: int) -> bytes:
        """The end of what has been read since the pipe had given `size` bytes."""
        return self._tail[max(len(self._tail) - (self.size - size), 0) :]

    def idle(self) -> list[Event]:
        self.last_output_at = None
        return self._locate(self._reader.idle())

    def close(self) -> list[Event]:
        if self.closed:
            return []
        self.closed, self.last_output_at = True, None
        os.close(self.descriptor)
        events = self._log_and_parse(self._masker.stream(b"", last=True))
        if self._partial:
            self._log.write(self._prefix + self._partial + b"\n")
        return events + self._locate(self._reader.close())

    def _log_and_parse(self, data: bytes) -> list[Event]:
        self._tail, self.size = (self._tail + data)[-_TAIL:], self.size + len(data)
        was_full = self._log.full
        self._reader.line = self._log.line
        if self._prefix:
            # Ranks share the log, so each writes only whole lines.
            *lines, self._partial = (self._partial + data).split(b"\n")
            if len(self._partial) > MAX_LINE:
                lines, self._partial = [*lines, self._partial], b""
            self._log.write(b"".join(self._prefix + line + b"\n" for line in lines))
        else:
            self._log.write(data)
        events = self._locate(self._reader.feed(data))
        if self._log.full and not was_full:
            kept = f"its first {MAX_LOG_BYTES >> 20} MiB and its end"
            events.append(Notice(message=f"the log keeps only {kept}, but all of it is judged"))
        return events

    def _locate(self, events: list[Event]) -> list[Event]:
        if not (self._node or self._log.full):
            return events
        for event in events:
            event.line = None
            if self._node and event.rank is None and isinstance(event, Metrics):
                event.rank = self._node
        # Sync events without a rank cannot be told apart between nodes, so only the first node's are kept.
        return [event for event in events if not (self._node and event.rank is None and isinstance(event, Sync))]
