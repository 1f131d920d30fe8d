"""Takes a stage's events to the monitor, through the file that keeps them.

One call is in flight at a time. A lone event so leaves at once, and a burst gathers into a batch by itself.
Slow answers mean that the monitor or the node is overloaded; then ordinary events wait a little, and a NaN never does.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from farm.errors import FarmError, Lost
from farm.events import Event
from farm.events.codec import encode

BATCH_BYTES = 64 << 10
MAX_EVENT_BYTES = 2 << 30
_MONITOR_PATIENCE = 60.0
_QUICK_ANSWER, _PAUSE_FACTOR, _LONGEST_PAUSE = 0.004, 50, 1.0


class Sender:
    def __init__(
        self, path: Path, monitor: Any, key: str, node: int, context: bytes, obey: Callable[[str], None]
    ) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        self._monitor, self._key, self._node, self._context, self._obey = monitor, key, node, context, obey
        self._written, self._judged = 0, -1
        self._urgent = 0
        """Up to here, nothing may wait."""
        self._answers: deque[float] = deque([0.0], maxlen=3)
        self._closed = self._pausing = False
        self._failure: FarmError | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def put(self, events: list[Event]) -> None:
        if self._failure:
            raise self._failure
        data = encode(events)
        if self._written + len(data) > MAX_EVENT_BYTES:
            raise FarmError(f"the stage's metrics exceed the limit of {MAX_EVENT_BYTES >> 30} GiB; log fewer")
        size, urgent = len(data), b"NaN" in data or b"Infinity" in data
        while data:
            data = data[os.write(self._file, data) :]
        with self._changed:
            self._written += size
            if urgent:
                self._urgent = self._written
            if urgent or not self._pausing:
                self._changed.notify_all()

    def drain(self) -> int:
        """Waits until the monitor has judged all, and gives how many bytes that is."""
        with self._changed:
            self._urgent = self._written
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._judged == self._written or self._failure)
        if self._failure:
            raise self._failure
        return self._written

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        failing_since = None
        while self._wait_for_work():
            try:
                self._send()
                failing_since = None
            except RayActorError:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _MONITOR_PATIENCE:
                    self._fail(Lost("the monitor did not come back"))
                time.sleep(0.1)
            except (RayError, OSError) as error:
                self._fail(FarmError(f"the monitor failed: {str(error).strip().splitlines()[-1]}"))
        with self._changed:
            self._changed.wait_for(lambda: self._closed)
        os.close(self._file)

    def _wait_for_work(self) -> bool:
        with self._changed:
            if (slowness := min(self._answers) - _QUICK_ANSWER) > 0 and self._written - self._judged < BATCH_BYTES:
                self._pausing, pause = True, min(_PAUSE_FACTOR * slowness, _LONGEST_PAUSE)
                self._changed.wait_for(lambda: self._closed or self._judged < self._urgent, pause)
                self._pausing = False
            self._changed.wait_for(lambda: self._closed or self._judged < self._written)
            return not (self._closed or self._failure)

    def _fail(self, failure: FarmError) -> None:
        with self._changed:
            self._failure = failure
            self._changed.notify_all()
        self._obey("stop")

    def _send(self) -> None:
        offset, size = max(self._judged, 0), BATCH_BYTES
        data = b""
        while offset < self._written and not data:
            data = os.pread(self._file, min(size, self._written - offset), offset)
            data, size = data[: data.rfind(b"\n") + 1], size * 4
        context = self._context if self._judged < 0 else None
        began = time.monotonic()
        judged, order = ray.get(self._monitor.ingest.remote(self._key, self._node, offset, data, context))
        # A large batch takes its time for another reason.
        self._answers.append((time.monotonic() - began) * (len(data) < BATCH_BYTES // 8))
        if order:
            self._obey(order)
        with self._changed:
            self._judged = judged
            self._changed.notify_all()
