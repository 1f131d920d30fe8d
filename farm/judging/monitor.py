"""The central actor that judges every stage.

All its state follows from the runners' event files. After a restart the runners send those again, and it reaches the
same verdicts.
"""

import importlib
import itertools
import pickle
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

from farm.checks.custom import describe_broken_check
from farm.checks.registry import builtin_checks
from farm.events import Tick
from farm.events.codec import decode
from farm.judging.judge import Judge
from farm.model.context import Context, Ending
from farm.model.verdict import Verdict
from farm.series.names import Kind
from farm.util.event_socket import Answer, EventSocketServer, Ticket

UNKNOWN = -1
# A script that asks `farm.should_stop()` gets this many steps to act on it.
_OVERRUN = 10
_OWN_CHECK_SECONDS, _ALARM_SECONDS = 10, 0.1


@dataclass
class _Stage:
    judge: Judge | None = None
    offsets: dict[int, int] = field(default_factory=dict)
    error: str = ""
    changed: bool = False
    has_custom_checks: bool = False

    def guarded(self) -> AbstractContextManager[None]:
        return _time_limit() if self.has_custom_checks else nullcontext()


@contextmanager
def _time_limit() -> Iterator[None]:
    """Interrupts a user's check that hangs, which would otherwise keep every other stage from being stopped."""

    alarms = itertools.count(1)

    def interrupt(*_: object) -> None:
        # Alarms are counted in place of seconds, because a paused machine gets only one however long it waits.
        if next(alarms) * _ALARM_SECONDS >= _OWN_CHECK_SECONDS:
            raise TimeoutError(f"it took over {_OWN_CHECK_SECONDS} s for one batch of values")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _ALARM_SECONDS, _ALARM_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Monitor:
    def __init__(self, host: str | None = None) -> None:
        """`host` is the address for the event socket. With None, events arrive only through actor calls."""
        self._host = host
        self._stages: dict[str, _Stage] = {}
        self._closed: deque[str] = deque(maxlen=256)
        self._lock = threading.Lock()
        self._server: EventSocketServer | None = None
        # A slow import in the middle of a sweep would delay every stage's stop, so these are made now.
        builtin_checks()
        importlib.import_module("farm.series.detector")

    def event_socket(self, key: str, node: int) -> Ticket | None:
        """The address and token of the event socket, or None if this stage must send its events by actor calls."""
        stage = self._stages.get(key)
        # Only the main thread, which serves actor calls, can put a time limit on a user's check.
        if self._host is None or stage is None or stage.has_custom_checks:
            return None
        with suppress(OSError):
            self._server = self._server or EventSocketServer(self._host)
            return self._server.admit(lambda offset, data: self.ingest(key, node, offset, data, None))
        return None

    def ingest(self, key: str, node: int, offset: int, data: bytes, context: bytes | None) -> Answer:
        """Judges a node's events from byte `offset` on. UNKNOWN asks for all of them again, with `context`."""
        with self._lock:
            return self._ingest(key, node, offset, data, context)

    def _ingest(self, key: str, node: int, offset: int, data: bytes, context: bytes | None) -> Answer:
        stage = self._stages.get(key)
        if stage is None and key in self._closed:
            return offset + len(data), "stop"
        if stage is None and context is None:
            return UNKNOWN, None
        try:
            if stage is None:
                stage = self._stages[key] = _Stage()
                unpickled: Context = pickle.loads(context or b"")
                stage.judge, stage.has_custom_checks = Judge(unpickled), bool(unpickled.custom_checks)
            if offset == stage.offsets.setdefault(node, 0) and data:
                stage.offsets[node] += len(data)
                stage.changed = True
                if stage.judge and not stage.error:
                    events = decode(data)
                    with stage.guarded():
                        stage.judge.feed([event for event in events if type(event) is not Tick] if node else events)
        except Exception as error:
            stage = self._stages[key]
            stage.error = describe_broken_check(error)
        return stage.offsets.setdefault(node, 0), _instruction(stage)

    def close(self, key: str, sizes: dict[int, int], ending: Ending) -> Verdict | str | None:
        """Returns the verdict; a message if a check broke; or None if a restart lost some of the stage's events."""
        with self._lock:
            stage = self._stages.pop(key, None)
            self._closed.append(key)
        if stage is not None and stage.error:
            return stage.error
        if stage is None or stage.judge is None or any(stage.offsets.get(n, 0) != size for n, size in sizes.items()):
            return None
        try:
            with stage.guarded():
                return stage.judge.finish(ending)
        except Exception as error:
            return describe_broken_check(error)

    def progress(self, keys: list[str]) -> dict[str, tuple[int | None, list[float]]]:
        """The step and a few values of the loss, for each of these stages that has had events since the last call."""
        news = {}
        with self._lock:
            for key in keys:
                if (stage := self._stages.get(key)) and stage.changed and stage.judge:
                    stage.changed = False
                    loss = stage.judge.stream.lead(Kind.LOSS)
                    news[key] = stage.judge.stream.clock.step, loss.curve.sketch() if loss else []
        return news


def _instruction(stage: _Stage) -> str | None:
    """What the runner must do: `stop`, or end at the `bound` or after an `overrun` of it.

    A stop may first take stacks for a `stall`, `record` one more pass, or take a `snapshot`.
    """
    judge = stage.judge
    if judge is None or stage.error:
        return "stop"
    if judge.must_stop:
        return "stall" if judge.findings[0].stall else judge.last_look or "stop"
    if judge.reached_bound:
        return "overrun" if judge.stream.clock.steps_run > (judge.exit_after or 0) + _OVERRUN else "bound"
    return None
