"""One run of a command: reads its output and reports until all of its processes have ended."""

import math
import os
import select
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farm import channel
from farm.events import Event
from farm.readers.follower import FileFollower
from farm.runner.channel_reader import ChannelReader
from farm.runner.crashes import describe_crash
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

    def request(self, action: str) -> None:
        """Acts on "stop" and "cancel" at once, and leaves other actions to the thread that reads the output."""
        if action not in self.requests:
            self.requests.add(action)
            if action in ("stop", "cancel"):
                self.stop("stopped" if action == "stop" else "cancelled")
            os.eventfd_write(self.wakeup, 1)

    def stop(self, reason: StopReason) -> None:
        if reason == "cancelled" or self.running:
            self.reason = self.reason or reason
            self._processes.stop(max(self._grace, _BOUND_GRACE) if reason == "bounded" else self._grace)


@dataclass
class EventSources:
    """Where a stage's events come from besides its output, and where they go. `setup` and pip have none."""

    channel: ChannelReader
    files: FileFollower | None
    put: Callable[[list[Event]], None]
    start_sending: Callable[[], None]


class Execution:
    def __init__(
        self, spec: AttemptSpec, processes: Processes, control: StopControl, log: Log, sources: EventSources | None
    ) -> None:
        self._spec, self._processes, self._control, self._log, self._sources = spec, processes, control, log, sources
        self._pipes: list[Pipe] = []
        self._poll = select.poll()
        self._began = self._last_output_at = time.monotonic()
        self._timers: dict[Callable[[], None], float] = {}
        self._meter = LoadMeter()
        self._oom_kills = oom_kills()
        self._crash: tuple[int, int] | None = None
        self._stalled = False
        self._ticks = 0
        self._pids: list[int] = []

    def run(self, name: str, script: str, env: dict[str, str], cwd: Path, ranks: list[dict[str, str]]) -> Outcome:
        """Starts one copy of the script for each of `ranks`. Messages call it `name`."""
        processes, control = self._processes, self._control
        processes.reset()
        try:
            for variables in ranks if control.reason is None else ():
                rank = int(variables["RANK"]) if len(ranks) > 1 else None
                descriptor = processes.start(script, env | variables, cwd)
                self._pipes.append(Pipe(descriptor, self._log, self._spec, rank, parse=self._sources is not None))
                control.running = True
            if self._sources:
                self._sources.start_sending()
            if control.reason:
                control.stop(control.reason)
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
        pipes = [pipe.descriptor for pipe in self._pipes]
        for descriptor in (processes.connection.fileno(), self._control.wakeup, *pipes):
            self._poll.register(descriptor, select.POLLIN)
        if timeout:
            self._timers[lambda: self._control.stop("timeout")] = self._began + timeout
        if sources:
            self._poll.register(sources.channel.wakeup, select.POLLIN)
            self._timers[self._tick] = self._began + TICK_SECONDS
            if sources.files:
                self._timers[self._read_files] = self._began + _FILE_SECONDS
        self._note_exits()
        while not processes.empty:
            ready = dict(self._poll.poll(self._milliseconds_to_wait()))
            self._read(ready)
            if processes.connection.fileno() in ready:
                processes.receive()
                self._note_exits()
            if self._control.wakeup in ready:
                os.eventfd_read(self._control.wakeup)
                self._handle_requests()
            now = time.monotonic()
            for action in [action for action, due in self._timers.items() if due <= now]:
                del self._timers[action]
                action()
        self._read_remaining()

    def _milliseconds_to_wait(self) -> int:
        if self._sources and self._sources.channel.has_more:
            return 0
        idle = [pipe.last_output_at + _IDLE_SECONDS for pipe in self._pipes if pipe.last_output_at]
        due = min([*self._timers.values(), *idle, time.monotonic() + 60])
        return max(math.ceil(1000 * (due - time.monotonic())), 0)

    def _read(self, ready: dict[int, int]) -> None:
        now = time.monotonic()
        printed: list[Event] = []
        for pipe in self._pipes:
            if not pipe.closed and pipe.descriptor in ready:
                self._last_output_at = now
                printed += pipe.read() or ()
                if pipe.closed:
                    self._poll.unregister(pipe.descriptor)
            elif pipe.last_output_at and now >= pipe.last_output_at + _IDLE_SECONDS:
                printed += pipe.idle()
        # Reports are read last and sent first, because what the probe saw of a step explains the line printed after it.
        reader = self._sources.channel if self._sources else None
        reported = reader.read() if reader and (printed or reader.has_more or reader.wakeup in ready) else []
        self._put(reported + printed)
        if reader and reader.wakeup in ready:
            os.read(reader.wakeup, 65536)
            # Writers send at most one wakeup in each interval, so what follows one must be looked for.
            self._timers[reader.expect_more] = time.monotonic() + channel.WAKEUP_INTERVAL

    def _read_remaining(self) -> None:
        sources = self._sources
        while sources:
            self._put(sources.channel.read())
            if not sources.channel.has_more:
                break
        for pipe in self._pipes:
            while not pipe.closed and (events := pipe.read()) is not None:
                self._put(events)
            self._put(pipe.close())
        if sources and sources.files:
            whole = self._control.reason in (None, "bounded") and self._crash is None
            self._put(sources.files.close() if whole else sources.files.poll())

    def _put(self, events: list[Event]) -> None:
        if events and self._sources:
            now = time.monotonic()
            for event in events:
                event.time = round((now if event.time is None else event.time) - self._began, 6)
            self._sources.put(events)

    def _note_exits(self) -> None:
        processes, control = self._processes, self._control
        if control.running and control.reason is None and self._crash is None:
            self._crash = next(((index, code) for index, code in processes.exits.items() if code), None)
            if self._crash:
                control.running = False
                processes.stop(self._spec.stage.grace)
        if control.running and processes.all_exited:
            control.running = False
            self._timers[lambda: processes.stop(self._spec.stage.grace)] = time.monotonic() + _LEFTOVER_SECONDS

    def _handle_requests(self) -> None:
        control, sources = self._control, self._sources
        if sources is None or control.reason:
            return
        if "stall" in control.requests and not self._stalled:
            self._stalled = True
            self._put(sources.channel.stacks(self._processes.pids()))
            # The other nodes learn of the stall at their next tick, and must still be hanging then.
            wait = 1.5 * TICK_SECONDS * (self._spec.stage.resources.nodes > 1)
            self._timers[lambda: control.stop("stopped")] = time.monotonic() + wait
        elif control.requests & {"bound", "overrun"}:
            stops_itself = sources.channel.ask_to_stop()
            if "overrun" in control.requests or not stops_itself:
                control.stop("bounded")

    def _tick(self) -> None:
        if self._control.running and self._control.reason is None:
            # Finding the processes means reading all of /proc, so it is done less often once they have started.
            if self._spec.stage.info.trains and (self._ticks < 4 or self._ticks % 8 == 0):
                self._pids = self._processes.pids()
            self._ticks += 1
            tick = self._meter.tick(self._pids)
            tick.quiet = round(time.monotonic() - self._last_output_at, 3)
            self._put([tick])
            self._timers[self._tick] = time.monotonic() + TICK_SECONDS

    def _read_files(self) -> None:
        assert self._sources and self._sources.files
        began = time.monotonic()
        self._put(self._sources.files.poll())
        self._timers[self._read_files] = time.monotonic() + max(_FILE_SECONDS, 20 * (time.monotonic() - began))

    def _outcome(self, name: str, ranks: list[dict[str, str]]) -> Outcome:
        stop, stage = self._control.reason, self._spec.stage
        if self._crash and stop != "cancelled":
            index, code = self._crash
            who = f"rank {ranks[index]['RANK']}" if ranks[index] else name
            return describe_crash(who, code, self._log.tail, oom_kills() > self._oom_kills)
        if stop == "timeout":
            message = f"still running after its timeout of {show_duration(stage.timeout or 0)}"
            return Outcome(how=stop, code="timeout", observed=stage.timeout, message=message)
        return Outcome(how=stop or "finished")
