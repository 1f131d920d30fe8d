"""Takes requests to stop a running command."""

import os
import weakref
from typing import Literal

from farm import channel
from farm.runner.processes import Processes

_BOUND_GRACE = 30.0
RECORD_SIGNALS = {"record": channel.RECORD_SIGNAL, "snapshot": channel.SNAPSHOT_SIGNAL}
"""The requests to stop that first let the probe's recorder have a last look."""
RECORD_SHARE = 0.5
"""How much of the grace that look may take."""

StopReason = Literal["stopped", "bounded", "timeout", "cancelled"]


class StopControl:
    """Takes requests to stop from other threads, which get them from the monitor or the driver."""

    def __init__(self, processes: Processes, grace: float) -> None:
        self._processes, self._grace = processes, grace
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self.wakeup)
        self.reason: StopReason | None = None
        self.requests: set[str] = set()
        self.running = False
        self.bound_came_late = False
        """True if the monitor asked for `exit_after`'s stop only after the timeout."""

    def request(self, action: str) -> None:
        """Acts on "stop" and "cancel" at once, and leaves other actions to the thread that reads the output."""
        if action not in self.requests:
            if self.reason == "timeout" and action in ("bound", "overrun") and "bound" not in self.requests:
                self.bound_came_late = True
            self.requests.add(action)
            if action in RECORD_SIGNALS:
                self.requests.add("stop")
            if action in ("stop", "cancel"):
                self.stop("stopped" if action == "stop" else "cancelled")
            os.eventfd_write(self.wakeup, 1)

    def stop_after(self, seconds: float) -> None:
        """Ends a stop that has been put off for these seconds of its grace."""
        self._processes.stop(max(self._grace - seconds, 0))

    def stop(self, reason: StopReason) -> None:
        if reason == "cancelled" or self.running:
            self.reason = self.reason or reason
            self._processes.stop(max(self._grace, _BOUND_GRACE) if reason == "bounded" else self._grace)
