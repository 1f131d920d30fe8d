"""A stage's clock, which stands still while one of its nodes is paused.

A thread beats ten times a second, and in a stage of several nodes it waits for one of the others before each beat. A
paused runner misses its beats, and so do those that wait for it. A trainer that hangs or stops itself misses none.
"""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from farm.runner.messages import Actor
from farm.util.errors import FarmError
from farm.util.text import show_duration

_BEAT_SECONDS = 0.1
# The clock runs on for this long after a beat.
_PATIENCE = 0.4
# A timeout inside the job may be put down to a pause of this length, for as long again as it lasted, or for a while.
_HARMFUL_SECONDS, _AFTERMATH_SECONDS = 0.5, 30.0


@dataclass
class _Pause:
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class StageClock:
    def __init__(self, peers: Sequence[Actor] = ()) -> None:
        self._peers = peers
        self._began = time.monotonic()
        self._next_beat_due = self._began + _PATIENCE
        self._pauses: list[_Pause] = []
        self._lock = threading.Lock()
        self.paused = 0.0
        """How many seconds the clock has stood still."""

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        threading.Thread(target=self._keep_beating, args=[done], daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _keep_beating(self, done: threading.Event) -> None:
        peers = itertools.cycle(self._peers)
        while not done.wait(_BEAT_SECONDS):
            # A lost node is the driver's business.
            with suppress(FarmError):
                if peer := next(peers, None):
                    peer.call("node")
            with self._lock:
                self._next_beat_due = self._catch_up() + _PATIENCE

    def _catch_up(self) -> float:
        now, due = time.monotonic(), self._next_beat_due
        if now > due:
            if not self._pauses or self._pauses[-1].start != due:
                self._pauses.append(_Pause(due, due))
            self.paused += now - self._pauses[-1].end
            self._pauses[-1].end = now
        return now

    def now(self) -> float:
        """Seconds since the stage began, without its pauses."""
        with self._lock:
            return self._catch_up() - self._began - self.paused

    def at(self, moment: float) -> float:
        """What the clock showed at an earlier `time.monotonic()`."""
        with self._lock:
            self._catch_up()
            later = itertools.takewhile(lambda pause: pause.end > moment, reversed(self._pauses))
            return moment - self._began - self.paused + sum(pause.end - max(pause.start, moment) for pause in later)

    def recent_pause(self) -> str:
        """Describes a pause that may just have made one of the job's own timeouts expire, if there was one."""
        with self._lock:
            now = self._catch_up()
            recent = [each.seconds for each in self._pauses if now - each.end < max(each.seconds, _AFTERMATH_SECONDS)]
        return self._describe(max(recent)) if max(recent, default=0) > _HARMFUL_SECONDS else ""

    def long_pauses(self) -> str:
        """Describes the pauses that are worth a notice, if there were any."""
        with self._lock:
            seconds = sum(pause.seconds + _PATIENCE for pause in self._pauses if pause.seconds > 2)
        return self._describe(seconds - _PATIENCE) if seconds else ""

    def _describe(self, counted: float) -> str:
        what = "one of the stage's nodes was paused or out of reach" if self._peers else "the machine was paused"
        return f"{what} for {show_duration(round(counted + _PATIENCE))}"
