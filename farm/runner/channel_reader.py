"""Reads what `farm.report()` and the probe write through `farm.channel`."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from farm import channel
from farm.events import Event, Metrics, Stacks, Unreadable
from farm.events.codec import decode
from farm.events.record import Recorded, RecorderStarted
from farm.readers.records import MAX_RECORD, MAX_STEP, record_event
from farm.util.masking import shorten

_READ_BYTES = 256 << 10
_STACKS_WAIT = 0.3
_LIBRARY = ("site-packages", "dist-packages", "/lib/python", "<frozen", "/farm/probe/")


class ChannelReader:
    def __init__(self, folder: Path, step_name: str | None) -> None:
        self._folder, self._step_name = folder, step_name
        (folder / channel.STACKS_FOLDER).mkdir(exist_ok=True)
        os.mkfifo(folder / channel.WAKEUP_PIPE)
        self.wakeup = os.open(folder / channel.WAKEUP_PIPE, os.O_RDWR | os.O_NONBLOCK)
        self._events = os.open(folder / channel.EVENTS_FILE, os.O_RDONLY | os.O_CREAT, 0o600)
        self._partial_line = b""
        self.has_more = False
        self._lost_an_event = False
        self._recorder: int | None = None
        self.is_recorded = False
        """True once the probe's recorder has sent the last of its record."""

    def close(self) -> None:
        os.close(self.wakeup)
        os.close(self._events)

    def ask_to_stop(self) -> bool:
        """Returns True if the script calls `farm.should_stop()`, and so will stop by itself."""
        (self._folder / channel.STOP_FILE).touch()
        return (self._folder / channel.POLLS_STOP_FILE).exists()

    def clear_wakeups(self) -> None:
        with suppress(BlockingIOError):
            self._lost_an_event |= channel.LOST_EVENT in os.read(self.wakeup, 65536)

    def lost_an_event(self) -> bool:
        """True if a process could not write an event, because the disk was full."""
        self.clear_wakeups()
        return self._lost_an_event

    def expect_more(self) -> None:
        self.has_more = True

    def read(self) -> list[Event]:
        data = os.read(self._events, _READ_BYTES)
        self.has_more = len(data) == _READ_BYTES
        whole, _, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        self._partial_line = self._partial_line[: 4 * MAX_RECORD]
        return [each for event in _decode(whole) for each in self._normalize(event)] if whole else []

    def _normalize(self, event: Event) -> list[Event]:
        if type(event) is not Metrics:
            if type(event) is RecorderStarted and event.listens:
                self._recorder, self.is_recorded = event.pid, False
            self.is_recorded |= type(event) is Recorded and event.part == "closing"
            return [event]
        if event.source == "wandb":
            records = record_event(event.values, self._step_name, None, "wandb")
            for record in records:
                assert isinstance(record, Metrics)
                record.time, record.rank = event.time, event.rank
                record.step = event.step if record.step is None else record.step
            return records
        if event.step is not None and abs(event.step) > MAX_STEP:
            event.step = None
        return [event]

    def signal_recorder(self, number: int, pids: list[int]) -> bool:
        """Returns False if none of these processes has a recorder that can take the signal."""
        with suppress(OSError):
            if self._recorder in pids and not self.is_recorded and _has_handler(self._recorder, number):
                os.kill(self._recorder, number)
                return True
        return False

    def stacks(self, pids: list[int]) -> list[Event]:
        """Makes each Python process write its stacks; `faulthandler` does so even where it hangs in C."""
        files = []
        for pid in pids:
            file = self._folder / channel.STACKS_FOLDER / str(pid)
            with suppress(OSError):
                if file.exists() and _has_handler(pid, channel.STACKS_SIGNAL):
                    os.kill(pid, channel.STACKS_SIGNAL)
                    files.append(file)
        time.sleep(_STACKS_WAIT if files else 0)
        found = [_parse_stacks(file.read_text(errors="replace")) for file in files]
        # Launchers and helpers run none of the user's code, so their stacks are shown only if there are no others.
        chosen = [each for each in found if each.top] or [each for each in found if each.text]
        return sorted(chosen, key=lambda each: (each.rank is None, each.rank or 0))


def _decode(lines: bytes) -> list[Event]:
    try:
        return decode(lines)
    except (ValueError, TypeError, KeyError):
        if b"\n" in lines:
            return [event for line in lines.split(b"\n") for event in _decode(line)]
        return [
            Unreadable(
                message=f"a report from the job could not be read: {shorten(lines.decode(errors='replace'), 80)!r}"
            )
        ]


def _has_handler(pid: int, number: int) -> bool:
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    caught = re.search(r"SigCgt:\s*(\w+)", status)
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _parse_stacks(text: str) -> Stacks:
    lines = text.splitlines()
    ranks = [line[5:] for line in lines if line.startswith("rank=") and line[5:].isdecimal()]
    threads = "\n".join(line for line in lines if not line.startswith("rank=")).strip().split("\n\n")
    # The main thread is written last.
    frames = [line.strip() for line in threads[-1].splitlines() if line.lstrip().startswith("File ")]
    own = [frame for frame in frames if not any(mark in frame for mark in _LIBRARY) and "/bin/" not in frame]
    top = own[0].removeprefix("File ").replace('"', "").replace(", line ", ":") if own else ""
    return Stacks(text="\n\n".join(reversed(threads))[:20_000], top=top, rank=int(ranks[-1]) if ranks else None)
