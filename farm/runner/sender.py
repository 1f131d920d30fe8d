"""Takes a stage's events to the monitor, through the file that keeps them.

One call is in flight at a time. A lone event so leaves at once, and a burst gathers into a batch by itself.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from farm.events import Event
from farm.events.codec import encode
from farm.runner.messages import Actor, AttemptSpec
from farm.util.errors import FarmError, Lost
from farm.util.event_socket import Answer, EventSocket

BATCH_BYTES = 64 << 10
MAX_EVENT_BYTES = 2 << 30
_MONITOR_PATIENCE = 60.0


class Sender:
    def __init__(
        self, path: Path, monitor: Actor, spec: AttemptSpec, context: bytes, obey: Callable[[str], None]
    ) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        self._monitor, self._context, self._obey = monitor, context, obey
        self._key, self._node, self._trains = spec.key, spec.node_rank, spec.stage.info.trains
        self._written, self._judged = 0, -1
        self._closed = False
        self._socket: EventSocket | None = None
        self._failure: FarmError | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, events: list[Event]) -> None:
        if self._failure:
            raise self._failure
        data = encode(events)
        if self._written + len(data) > MAX_EVENT_BYTES:
            raise FarmError(f"the stage's metrics exceed the limit of {MAX_EVENT_BYTES >> 30} GiB; log fewer")
        size = len(data)
        while data:
            data = data[os.write(self._file, data) :]
        with self._changed:
            self._written += size
            self._changed.notify_all()

    def drain(self) -> int:
        """Waits until the monitor has judged all, and gives how many bytes that is."""
        with self._changed:
            self._changed.wait_for(lambda: self._judged == self._written or self._failure)
        if self._failure:
            raise self._failure
        return self._written

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread.ident is None:
            os.close(self._file)

    def _serve(self) -> None:
        failing_since = None
        while self._wait_for_work():
            try:
                self._send()
                failing_since = None
            except Lost:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _MONITOR_PATIENCE:
                    self._fail(Lost("the monitor did not come back"))
                time.sleep(0.1)
            except (FarmError, OSError) as error:
                self._fail(FarmError(f"the stage's events could not be sent: {error}"))
        with self._changed:
            self._changed.wait_for(lambda: self._closed)
        os.close(self._file)
        if self._socket:
            self._socket.close()

    def _wait_for_work(self) -> bool:
        with self._changed:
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
        judged, order = self._ingest(offset, data)
        if order:
            self._obey(order)
        with self._changed:
            self._judged = judged
            self._changed.notify_all()

    def _ingest(self, offset: int, data: bytes) -> Answer:
        if self._socket:
            try:
                return self._socket.ingest(offset, data)
            except OSError:
                self._socket.close()
                self._socket = None
        opens = self._judged < 0
        context = self._context if opens else None
        answer: Answer = self._monitor.call("ingest", self._key, self._node, offset, data, context)
        # Other stages say too little to need one.
        if opens and self._trains and (ticket := self._monitor.call("event_socket", self._key, self._node)):
            with suppress(OSError):
                self._socket = EventSocket(ticket)
        return answer
