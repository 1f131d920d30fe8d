"""Writes a stage's events to a file, and sends them from there to the monitor.

One call is in flight at a time. So a single event is sent at once, and a burst is sent in batches.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from farm.events import Event
from farm.events.codec import encode
from farm.runner.messages import Actor, AttemptSpec
from farm.util.errors import FarmError, Lost
from farm.util.event_socket import Answer, EventSocket

BATCH_BYTES = 64 << 10
MAX_EVENT_BYTES = 2 << 30
_MONITOR_TIMEOUT = 60.0


class Sender:
    def __init__(
        self, path: Path, monitor: Actor, spec: AttemptSpec, context: bytes, on_request: Callable[[str], None]
    ) -> None:
        self._file = path.open("wb")
        self._monitor, self._context, self._on_request = monitor, context, on_request
        self._key, self._node, self._trains = spec.key, spec.node_rank, spec.stage.info.trains
        self._written, self._judged = 0, -1
        self._closed = False
        self._socket: EventSocket | None = None
        self._failure: FarmError | None = None
        self._changed = threading.Condition()

    def start(self) -> None:
        threading.Thread(target=self._serve, args=[open(self._file.name, "rb")], daemon=True).start()  # noqa: SIM115

    def put(self, events: list[Event]) -> None:
        if self._failure:
            raise self._failure
        data = encode(events)
        if self._written + len(data) > MAX_EVENT_BYTES:
            raise FarmError(f"the stage's metrics exceed the limit of {MAX_EVENT_BYTES >> 30} GiB; log fewer")
        self._file.write(data)
        self._file.flush()
        with self._changed:
            self._written += len(data)
            self._changed.notify_all()

    def drain(self) -> int:
        """Waits until the monitor has judged every event, and returns their size in bytes."""
        with self._changed:
            self._changed.wait_for(lambda: self._judged == self._written or self._failure)
        if self._failure:
            raise self._failure
        return self._written

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._file.close()

    def _serve(self, file: IO[bytes]) -> None:
        failing_since = None
        while self._wait_for_work():
            try:
                self._send(file)
                failing_since = None
            except Lost:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _MONITOR_TIMEOUT:
                    self._fail(Lost("the monitor did not come back"))
                time.sleep(0.1)
            except (FarmError, OSError) as error:
                self._fail(FarmError(f"the stage's events could not be sent: {error}"))
        file.close()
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
        self._on_request("stop")

    def _send(self, file: IO[bytes]) -> None:
        offset = file.seek(max(self._judged, 0))
        # What is written ends with a whole line, so a batch that stops short of that can be read to its line's end.
        data = file.read(min(BATCH_BYTES, self._written - offset))
        if data and not data.endswith(b"\n"):
            data += file.readline()
        judged, request = self._ingest(offset, data)
        if request:
            self._on_request(request)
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
        is_first = self._judged < 0
        context = self._context if is_first else None
        answer: Answer = self._monitor.call("ingest", self._key, self._node, offset, data, context)
        # Stages that do not train send too few events to need a socket.
        if is_first and self._trains and (ticket := self._monitor.call("event_socket", self._key, self._node)):
            with suppress(OSError):
                self._socket = EventSocket(ticket)
        return answer
