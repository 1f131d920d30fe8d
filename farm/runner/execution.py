"""One run of a command: reads all that it gives until it and its descendants are gone."""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farm import channel
from farm.events import Event
from farm.readers.follower import FileFollower
from farm.runner.endings import describe_death
from farm.runner.inbox import Inbox
from farm.runner.load import LoadMeter, oom_kills
from farm.runner.messages import AttemptSpec, Outcome
from farm.runner.output import Log, Pipe
from farm.runner.processes import Processes
from farm.util.text import show_duration

TICK_SECONDS = 1.0
_IDLE_SECONDS = 0.03
_FILE_SECONDS = 0.1
# `tee` and the like may outlive the command by a moment.
_LEFTOVER_SECONDS = 1.0
_BOUND_GRACE = 30.0

Stop = Literal["stopped", "bounded", "timeout", "cancelled"]


class Control:
    """Orders from other threads: the monitor's and the driver's."""

    def __init__(self, processes: Processes, grace: float) -> None:
        self._processes, self._grace = processes, grace
        self.woken = os.eventfd(0, os.EFD_NONBLOCK)
        self.stop: Stop | None = None
        self.orders: set[str] = set()
        self.running = False

    def __del__(self) -> None:
        os.close(self.woken)

    def obey(self, order: str) -> None:
        if order not in self.orders:
            self.orders.add(order)
            if order in ("stop", "cancel"):
                self.end("stopped" if order == "stop" else "cancelled")
            os.eventfd_write(self.woken, 1)

    def end(self, why: Stop) -> None:
        if why == "cancelled" or self.running:
            self.stop = self.stop or why
            self._processes.stop(max(self._grace, _BOUND_GRACE) if why == "bounded" else self._grace)


@dataclass
class Sources:
    """All that is read besides the pipes."""

    inbox: Inbox
    files: FileFollower | None
    put: Callable[[list[Event]], None]
    start_sending: Callable[[], None]


class Execution:
    def __init__(
        self, spec: AttemptSpec, processes: Processes, control: Control, log: Log, sources: Sources | None
    ) -> None:
        self._spec, self._processes, self._control, self._log, self._sources = spec, processes, control, log, sources
        self._pipes: list[Pipe] = []
        self._poll = select.poll()
        self._began = self._heard_at = time.monotonic()
        self._timers: dict[Callable[[], None], float] = {}
        self._meter = LoadMeter()
        self._oom_kills = oom_kills()
        self._death: tuple[int, int] | None = None
        self._stalled = False
        self._ticks = 0
        self._pids: list[int] = []

    def run(self, name: str, script: str, env: dict[str, str], cwd: Path, ranks: list[dict[str, str]]) -> Outcome:
        """Starts one copy of the script for each of `ranks`. Messages call it `name`."""
        processes, control = self._processes, self._control
        processes.reset()
        try:
            for variables in ranks if control.stop is None else ():
                rank = int(variables["RANK"]) if len(ranks) > 1 else None
                descriptor = processes.start(script, env | variables, cwd)
                self._pipes.append(Pipe(descriptor, self._log, self._spec, rank, read=self._sources is not None))
                control.running = True
            if self._sources:
                self._sources.start_sending()
            if control.stop:
                control.end(control.stop or "stopped")
            self._watch()
        finally:
            control.running = False
            processes.clear()
            for pipe in self._pipes:
                with suppress(OSError):
                    pipe.close()
        return self._outcome(name, ranks)

    def _watch(self) -> None:
        processes, sources, timeout = self._processes, self._sources, self._spec.stage.timeout
        for descriptor in (processes.link.fileno(), self._control.woken, *(pipe.descriptor for pipe in self._pipes)):
            self._poll.register(descriptor, select.POLLIN)
        if timeout:
            self._timers[self._time_out] = self._began + timeout
        if sources:
            self._poll.register(sources.inbox.bell, select.POLLIN)
            self._timers[self._tick] = self._began + TICK_SECONDS
            if sources.files:
                self._timers[self._read_files] = self._began + _FILE_SECONDS
        self._note_exits()
        while not processes.empty:
            ready = dict(self._poll.poll(self._milliseconds_to_wait()))
            self._read(ready)
            if processes.link.fileno() in ready:
                processes.listen()
                self._note_exits()
            if self._control.woken in ready:
                os.eventfd_read(self._control.woken)
                self._follow_orders()
            now = time.monotonic()
            for action in [action for action, due in self._timers.items() if due <= now]:
                del self._timers[action]
                action()
        self._read_the_rest()

    def _milliseconds_to_wait(self) -> int:
        if self._sources and self._sources.inbox.more:
            return 0
        due = [*self._timers.values(), *(pipe.heard_at + _IDLE_SECONDS for pipe in self._pipes if pipe.heard_at)]
        return max(math.ceil(1000 * min(min(due, default=math.inf) - time.monotonic(), 60)), 0)

    def _read(self, ready: dict[int, int]) -> None:
        now = time.monotonic()
        printed: list[Event] = []
        for pipe in self._pipes:
            if not pipe.closed and pipe.descriptor in ready:
                self._heard_at = now
                printed += pipe.read() or ()
                if pipe.closed:
                    self._poll.unregister(pipe.descriptor)
            elif pipe.heard_at and now >= pipe.heard_at + _IDLE_SECONDS:
                printed += pipe.idle()
        # Read last and sent first: what the probe saw of a step explains the line printed after it.
        inbox = self._sources.inbox if self._sources else None
        reported = inbox.read() if inbox and (printed or inbox.more or inbox.bell in ready) else []
        self._put(reported + printed)
        if inbox and inbox.rang:
            inbox.rang = False
            self._timers[self._read_inbox] = time.monotonic() + channel.WAKEUP_INTERVAL

    def _read_inbox(self) -> None:
        """Takes what was written without a ring, just after one."""
        assert self._sources
        self._sources.inbox.more = True

    def _read_the_rest(self) -> None:
        sources = self._sources
        while sources:
            self._put(sources.inbox.read())
            if not sources.inbox.more:
                break
        for pipe in self._pipes:
            while not pipe.closed and (events := pipe.read()) is not None:
                self._put(events)
            self._put(pipe.close())
        if sources and sources.files:
            whole = self._control.stop in (None, "bounded") and self._death is None
            self._put(sources.files.close() if whole else sources.files.poll())

    def _put(self, events: list[Event]) -> None:
        if events and self._sources:
            now = time.monotonic()
            for event in events:
                event.time = round((now if event.time is None else event.time) - self._began, 6)
            self._sources.put(events)

    def _note_exits(self) -> None:
        processes, control = self._processes, self._control
        if control.running and control.stop is None and self._death is None:
            self._death = next(((index, code) for index, code in processes.exits.items() if code), None)
            if self._death:
                control.running = False
                processes.stop(self._spec.stage.grace)
        if control.running and processes.all_exited:
            control.running = False
            self._timers[self._end_leftovers] = time.monotonic() + _LEFTOVER_SECONDS

    def _end_leftovers(self) -> None:
        self._processes.stop(self._spec.stage.grace)

    def _time_out(self) -> None:
        self._control.end("timeout")

    def _follow_orders(self) -> None:
        control, sources = self._control, self._sources
        if sources is None or control.stop:
            return
        if "stall" in control.orders and not self._stalled:
            self._stalled = True
            self._put(sources.inbox.stacks(self._processes.pids()))
            # The other nodes hear of the stall at their next tick, and must still be hanging then.
            wait = 1.5 * TICK_SECONDS * (self._spec.stage.resources.nodes > 1)
            self._timers[lambda: control.end("stopped")] = time.monotonic() + wait
        elif control.orders & {"bound", "overrun"}:
            sources.inbox.ask_to_stop()
            if "overrun" in control.orders or not sources.inbox.has(channel.POLLS_STOP_FILE):
                control.end("bounded")

    def _tick(self) -> None:
        if self._control.running and self._control.stop is None:
            # Finding them means listing all of /proc.
            if self._spec.stage.info.trains and (self._ticks < 4 or self._ticks % 8 == 0):
                self._pids = self._processes.pids()
            self._ticks += 1
            tick = self._meter.tick(self._pids)
            tick.quiet = round(time.monotonic() - self._heard_at, 3)
            self._put([tick])
            self._timers[self._tick] = time.monotonic() + TICK_SECONDS

    def _read_files(self) -> None:
        assert self._sources and self._sources.files
        began = time.monotonic()
        self._put(self._sources.files.poll())
        self._timers[self._read_files] = time.monotonic() + max(_FILE_SECONDS, 20 * (time.monotonic() - began))

    def _outcome(self, name: str, ranks: list[dict[str, str]]) -> Outcome:
        stop, stage = self._control.stop, self._spec.stage
        if self._death and stop != "cancelled":
            index, code = self._death
            who = f"rank {ranks[index]['RANK']}" if ranks[index] else name
            return describe_death(who, code, self._log.tail, oom_kills() > self._oom_kills)
        if stop == "timeout":
            message = f"still running after its timeout of {show_duration(stage.timeout or 0)}"
            return Outcome(how=stop, code="timeout", observed=stage.timeout, message=message)
        return Outcome(how=stop or "finished")
