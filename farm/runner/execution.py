"""One run of a command: reads its output and reports until all of its processes have ended."""

import math
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from farm import channel
from farm.events import Event, Metrics, Notice, Tick
from farm.readers.follower import FileFollower
from farm.runner.channel_reader import ChannelReader
from farm.runner.container import Container
from farm.runner.crashes import describe_crash, without_late_steps
from farm.runner.disk_watch import DiskWatch
from farm.runner.load import LoadMeter, oom_kills
from farm.runner.machine_faults import blame_machine
from farm.runner.messages import Actor, AttemptSpec, Outcome
from farm.runner.output import Log, Pipe
from farm.runner.pauses import StageClock
from farm.runner.private_ray import PlacementWatch
from farm.runner.processes import Processes
from farm.runner.script_verdict import ScriptVerdict, describe
from farm.runner.shell_syntax import needs_tracing
from farm.runner.stop_control import RECORD_SHARE, RECORD_SIGNALS, StopControl
from farm.runner.tracing import Trace
from farm.util.text import show_duration

TICK_SECONDS = 1.0
_IDLE_SECONDS = 0.03
_FILE_SECONDS = 0.1
# `tee` and the like may outlive the command by a moment.
_LEFTOVER_SECONDS = 1.0
# Reading stops after this many chunks, in case a background job never stops printing.
_CATCH_UP_READS = 32


@dataclass
class EventSources:
    """Where a stage's events come from besides its output, and where they go. `setup` and pip have none."""

    channel: ChannelReader
    files: FileFollower | None
    put: Callable[[list[Event]], None]
    start_sending: Callable[[], None]
    peers: Sequence[Actor] = ()
    """The runners on the stage's other nodes."""


class Execution:
    def __init__(
        self,
        spec: AttemptSpec,
        processes: Processes,
        control: StopControl,
        log: Log,
        sources: EventSources | None,
        disks: DiskWatch,
        container: Container | None = None,
    ) -> None:
        self._container = container
        self._spec, self._processes, self._control, self._log, self._sources = spec, processes, control, log, sources
        self._pipes: list[Pipe] = []
        self._poll = select.poll()
        self._disks, self._clock = disks, StageClock(sources.peers if sources else ())
        self._last_output_at = self._paused_by_last_tick = 0.0
        self._timers: dict[Callable[[], None], float] = {}
        self._meter, self._placement = LoadMeter(), PlacementWatch()
        self._unplaced: Outcome | None = None
        self._oom_kills = oom_kills()
        self._traces: dict[int, Trace] = {}
        self._exited: set[int] = set()
        self._crashed: int | None = None
        """The index of the first copy of the script that crashed."""
        self.notes: list[str] = []
        self._stalled = False
        self._ticks = 0
        self._pids: list[int] = []

    def run(self, name: str, script: str, env: dict[str, str], cwd: Path, ranks: list[dict[str, str]]) -> Outcome:
        """Starts one copy of the script for each of `ranks`. Messages call it `name`."""
        with self._container.running() if self._container else nullcontext(), self._clock.running():
            self._start_and_watch(script, env, cwd, ranks)
        if not self._spec.node_rank and (pauses := self._clock.long_pauses()):
            self._put([Notice(message=f"{pauses}, which does not count toward stalls, timeouts or step times")])
        outcome = self._outcome(name, ranks)
        return self._container.blame(outcome, self._crashed) if self._container else outcome

    def _start_and_watch(self, script: str, env: dict[str, str], cwd: Path, ranks: list[dict[str, str]]) -> None:
        processes, control = self._processes, self._control
        processes.reset()
        try:
            for index, variables in enumerate(ranks if control.reason is None else ()):
                rank = int(variables["RANK"]) if len(ranks) > 1 else None
                if needs_tracing(script, cwd):
                    self._traces[index] = Trace(script)
                    variables = variables | self._traces[index].variables(env)
                descriptor = (self._container or processes).start(script, env | variables, cwd)
                self._pipes.append(Pipe(descriptor, self._log, self._spec, rank))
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
            for trace in self._traces.values():
                trace.close()

    def _watch(self) -> None:
        processes, sources, timeout = self._processes, self._sources, self._spec.stage.timeout
        pipes = [pipe.descriptor for pipe in self._pipes]
        traces = [trace.messages for trace in self._traces.values()]
        for descriptor in (processes.connection.fileno(), self._control.wakeup, *pipes, *traces):
            self._poll.register(descriptor, select.POLLIN)
        if timeout:
            self._when_clock_shows(timeout, self._time_out)
        if sources:
            self._poll.register(sources.channel.wakeup, select.POLLIN)
            self._timers[self._tick] = time.monotonic() + TICK_SECONDS
            if sources.files:
                self._timers[self._read_files] = time.monotonic() + _FILE_SECONDS
        self._note_exits()
        while not processes.empty:
            ready = dict(self._poll.poll(self._milliseconds_to_wait()))
            self._read(ready)
            for index, trace in self._traces.items():
                if trace.messages in ready:
                    self._catch_up(index)
                    trace.answer(self._pipes[index])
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

    def _time_out(self) -> None:
        if self._control.reason is None:
            self._unplaced = self._placement.blame(self._clock.now(), has_stalled=self._spec.stage.info.trains)
        self._control.stop("timeout")

    def _when_clock_shows(self, due: float, action: Callable[[], None]) -> None:
        """Unlike the other timers, this one is put off by a pause."""
        if (left := due - self._clock.now()) > 0:
            self._timers[lambda: self._when_clock_shows(due, action)] = time.monotonic() + max(left, _IDLE_SECONDS)
        else:
            action()

    def _milliseconds_to_wait(self) -> int:
        if self._sources and self._sources.channel.has_more:
            return 0
        idle = [pipe.last_output_at + _IDLE_SECONDS for pipe in self._pipes if pipe.last_output_at]
        due = min([*self._timers.values(), *idle, time.monotonic() + 60])
        return max(math.ceil(1000 * (due - time.monotonic())), 0)

    def _read(self, ready: dict[int, int]) -> None:
        now = time.monotonic()
        printed: list[Event] = []
        for index, pipe in enumerate(self._pipes):
            events: list[Event] = []
            if not pipe.closed and pipe.descriptor in ready:
                if (read := pipe.read()) is not None:
                    self._last_output_at, events = self._clock.now(), read
                if pipe.closed:
                    self._poll.unregister(pipe.descriptor)
            elif pipe.last_output_at and now >= pipe.last_output_at + _IDLE_SECONDS:
                events = pipe.idle()
            printed += self._credit(events, index)
        # Reports are read last and sent first, because what the probe saw of a step explains the line printed after it.
        reader = self._sources.channel if self._sources else None
        reported = reader.read() if reader and (printed or reader.has_more or reader.wakeup in ready) else []
        self._put(self._credit(reported) + printed)
        if reader and reader.wakeup in ready:
            reader.clear_wakeups()
            # Writers send at most one wakeup in each interval, so what follows one must be looked for.
            self._timers[reader.expect_more] = time.monotonic() + channel.WAKEUP_INTERVAL

    def _credit(self, events: list[Event], index: int | None = None) -> list[Event]:
        """Tells a script's trace if there are steps among the events, and returns them."""
        ranks = {each.rank or 0 for each in events if isinstance(each, Metrics)} if self._traces else ()
        for rank in ranks:
            if trace := self._traces.get(rank % len(self._pipes) if index is None else index):
                trace.saw_steps()
        return events

    def _catch_up(self, index: int) -> None:
        """Reads everything that a script has given so far, before its trace moves on to the next command."""
        trace, pipe, sources = self._traces[index], self._pipes[index], self._sources
        ended = trace.ended_jobs()
        for _ in range(_CATCH_UP_READS):
            size = pipe.size
            if sources:
                sources.channel.expect_more()
            self._read({pipe.descriptor: select.POLLIN})
            if pipe.size == size and not (sources and sources.channel.has_more):
                break
        if pipe.last_output_at:
            self._put(self._credit(pipe.idle(), index))
        if sources and sources.files:
            self._put(self._credit(sources.files.poll()))
        for command in ended:
            trace.end_job(command, pipe)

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
            whole = self._control.reason in (None, "bounded") and self._crashed is None
            self._put(sources.files.close() if whole else sources.files.poll())

    def _put(self, events: list[Event]) -> None:
        if events and self._sources:
            now = self._clock.now()
            for event in events:
                event.time = round(now if event.time is None else self._clock.at(event.time), 6)
            self._placement.note(events, now)
            self._sources.put(events)

    def _note_exits(self) -> None:
        processes, control = self._processes, self._control
        for index, code in processes.exits.items():
            if index not in self._exited and control.running and control.reason is None:
                self._exited.add(index)
                if index in self._traces:
                    self._catch_up(index)
                    code = self._traces[index].exit_status(code)
                    self._traces[index].script_ended(code, self._pipes[index])
                if code or (index in self._traces and self._verdict(index).crashed(False)):
                    self._crashed, control.running = index, False
                    processes.stop(self._spec.stage.grace)
        if control.running and processes.all_exited:
            control.running = False
            # After a stop, the processes already have their own time to end.
            if control.reason is None:
                self._when_clock_shows(self._clock.now() + _LEFTOVER_SECONDS / 4, self._trace_leftovers)
                self._when_clock_shows(self._clock.now() + _LEFTOVER_SECONDS, self._end_leftovers)

    def _trace_leftovers(self) -> None:
        if 0 in self._traces:
            self._catch_up(0)
            self._traces[0].add_leftovers(self._processes.pids(), self._pipes[0])

    def _end_leftovers(self) -> None:
        for index, trace in self._traces.items():
            self._catch_up(index)
            trace.stopped = True
        self._processes.stop(self._spec.stage.grace)

    def _verdict(self, index: int) -> ScriptVerdict:
        is_first = not (index or self._spec.node_rank)
        needs_steps = is_first and self._sources is not None and self._spec.stage.info.trains
        return ScriptVerdict(self._traces[index], needs_steps, is_setup=self._sources is None)

    def _handle_requests(self) -> None:
        control, sources = self._control, self._sources
        if sources is None or control.reason:
            return
        if "stall" in control.requests and not self._stalled:
            self._stalled, self._unplaced = True, self._placement.blame(self._clock.now(), has_stalled=True)
            self._put(sources.channel.stacks(self._processes.pids()))
            # The other nodes learn of the stall at their next tick, and must still be hanging then.
            wait = 1.5 * TICK_SECONDS * (self._spec.stage.resources.nodes > 1)
            self._timers[lambda: control.stop("stopped")] = time.monotonic() + wait
        elif asked := next((each for each in RECORD_SIGNALS if each in control.requests), None):
            self._stop_after_record(sources.channel, RECORD_SIGNALS[asked])
        elif control.requests & {"bound", "overrun"}:
            stops_itself = sources.channel.ask_to_stop()
            if "overrun" in control.requests or not stops_itself:
                for trace in self._traces.values():
                    trace.stopped = True
                control.stop("bounded")

    def _stop_after_record(self, reader: ChannelReader, number: int) -> None:
        control, began = self._control, time.monotonic()
        # The first node's rank cannot make another pass unless the other nodes' ranks do.
        is_needed = self._spec.node_rank and number == channel.RECORD_SIGNAL
        if not (control.running and (is_needed or reader.signal_recorder(number, self._processes.pids()))):
            control.stop("stopped")
            return
        control.reason = control.reason or "stopped"

        def look() -> None:
            waited = time.monotonic() - began
            if reader.is_recorded or waited > RECORD_SHARE * self._spec.stage.grace:
                control.stop_after(waited)
            else:
                reader.expect_more()
                self._timers[look] = time.monotonic() + channel.WAKEUP_INTERVAL

        look()

    def _tick(self) -> None:
        if self._control.running and self._control.reason is None:
            # Finding the processes means reading all of /proc, so it is done less often once they have started.
            if self._spec.stage.info.trains and (self._ticks < 4 or self._ticks % 8 == 0):
                self._pids = self._processes.pids()
            self._ticks += 1
            tick = self._meter.tick(self._pids)
            self._disks.glance()
            # On a busy node this loop may have been away for seconds. The tick waits for one more round of reading,
            # so that steps which lie unread are not taken for a stall.
            self._timers[lambda: self._send_tick(tick)] = tick.time = time.monotonic()
            if self._sources:
                self._sources.channel.expect_more()

    def _send_tick(self, tick: Tick) -> None:
        if self._control.running and self._control.reason is None:
            tick.quiet = round(max(self._clock.at(tick.time or 0) - self._last_output_at, 0), 3)
            if (paused := self._clock.paused) > self._paused_by_last_tick:
                tick.paused, self._paused_by_last_tick = paused - self._paused_by_last_tick, paused
            self._put([tick])
            self._timers[self._tick] = time.monotonic() + TICK_SECONDS
            if not self._stalled and (unplaced := self._placement.blame(self._clock.now(), has_stalled=False)):
                self._unplaced = unplaced
                self._control.stop("stopped")

    def _read_files(self) -> None:
        assert self._sources and self._sources.files
        began = time.monotonic()
        self._put(self._credit(self._sources.files.poll()))
        self._timers[self._read_files] = time.monotonic() + max(_FILE_SECONDS, 20 * (time.monotonic() - began))

    def _outcome(self, name: str, ranks: list[dict[str, str]]) -> Outcome:
        stop, stage = self._control.reason, self._spec.stage
        names = [f"rank {each['RANK']}" if each else name for each in ranks]
        if self._unplaced and stop in ("stopped", "timeout"):
            return self._unplaced
        if self._crashed is not None and stop != "cancelled":
            return self._describe_crash(self._crashed, names[self._crashed])
        for index, trace in self._traces.items() if stop in (None, "bounded") else ():
            for command in trace.ended_jobs() if not trace.stopped else ():
                trace.end_job(command, self._pipes[index])
            verdict = self._verdict(index)
            if stop and verdict.crashed(script_failed=False):
                return self._describe_crash(index, names[index])
            if not stop and (trainer := verdict.unfinished()):
                message = f"{describe(trainer, names[index])} was still running in the background when the script ended"
                return Outcome(how="crashed", code="left-running", message=f"{message}; add `wait $!` after it")
            self.notes += verdict.notes(name)
        self._put([Notice(message=note) for note in self.notes])
        if stop == "timeout":
            message = f"still running after its timeout of {show_duration(stage.timeout or 0)}"
            return Outcome(how=stop, code="timeout", observed=stage.timeout, message=message)
        return Outcome(how=stop or "finished")

    def _describe_crash(self, index: int, who: str) -> Outcome:
        code, output = self._processes.exits.get(index, 0), self._pipes[index].output_since(0)
        if index in self._traces and (command := self._verdict(index).crashed(script_failed=bool(code))):
            who = who if self._traces[index].commands == [command] and command.status else describe(command, who)
            code = command.status or 1
            output = without_late_steps(command.output) if command.shows_own_traceback else command.output
            who = f"a program in {who}" if command.status == 0 else who
        peers = tuple(pipe.output_since(0) for pipe in self._pipes if pipe is not self._pipes[index])
        crash = describe_crash(who, code, output, oom_kills() > self._oom_kills, peers)
        if crash.how != "crashed":
            return crash
        return blame_machine(crash, code, output, peers, self._disks, self._clock.recent_pause())
