"""The runner's end of `farm.channel`."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from farm import channel
from farm.events import Event, Metrics, Stacks, Unreadable
from farm.events.codec import decode
from farm.readers.records import MAX_RECORD, MAX_STEP, record_event

_READ = 256 << 10
_STACKS_WAIT = 0.3
_LIBRARY = ("site-packages", "dist-packages", "/lib/python", "<frozen", "/farm/probe/")


class Inbox:
    def __init__(self, folder: Path, step_name: str | None) -> None:
        self._folder, self._step_name = folder, step_name
        (folder / channel.STACKS_FOLDER).mkdir(exist_ok=True)
        os.mkfifo(folder / channel.WAKEUP_PIPE)
        self.bell = os.open(folder / channel.WAKEUP_PIPE, os.O_RDWR | os.O_NONBLOCK)
        self._events = os.open(folder / channel.EVENTS_FILE, os.O_RDONLY | os.O_CREAT, 0o600)
        self._rest = b""
        self.more = self.rang = False

    def close(self) -> None:
        os.close(self.bell)
        os.close(self._events)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def ask_to_stop(self) -> None:
        (self._folder / channel.STOP_FILE).touch()

    def read(self) -> list[Event]:
        with suppress(BlockingIOError):
            self.rang = bool(os.read(self.bell, 65536))
        data = os.read(self._events, _READ)
        self.more = len(data) == _READ
        whole, _, self._rest = (self._rest + data).rpartition(b"\n")
        self._rest = self._rest[: 4 * MAX_RECORD]
        if not whole:
            return []
        try:
            events = decode(whole)
        except (ValueError, TypeError, KeyError):
            events = [event for line in whole.split(b"\n") for event in _decode_line(line)]
        return [each for event in events for each in self._understood(event)]

    def _understood(self, event: Event) -> list[Event]:
        if type(event) is not Metrics:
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

    def stacks(self, pids: list[int]) -> list[Event]:
        """Makes each Python process write its stacks; `faulthandler` does so even where it hangs in C."""
        files = {pid: self._folder / channel.STACKS_FOLDER / str(pid) for pid in pids}
        files = {pid: file for pid, file in files.items() if file.exists() and _catches(pid, channel.STACKS_SIGNAL)}
        for pid in files:
            with suppress(OSError):
                os.kill(pid, channel.STACKS_SIGNAL)
        time.sleep(_STACKS_WAIT if files else 0)
        found = [_stacks_in(file.read_text(errors="replace")) for file in files.values()]
        # Launchers and helpers have no frame of the user's.
        chosen = [each for each in found if each.top] or [each for each in found if each.text]
        return sorted(chosen, key=lambda each: (each.rank is None, each.rank or 0))


def _decode_line(line: bytes) -> list[Event]:
    try:
        return decode(line)
    except (ValueError, TypeError, KeyError):
        return [Unreadable(message=f"a report from the job could not be read: {line[:80]!r}")]


def _catches(pid: int, number: int) -> bool:
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith("SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _stacks_in(text: str) -> Stacks:
    lines = text.splitlines()
    ranks = [line[5:] for line in lines if line.startswith("rank=") and line[5:].isdecimal()]
    threads = "\n".join(line for line in lines if not line.startswith("rank=")).strip().split("\n\n")
    # The main thread is written last.
    frames = [line.strip() for line in threads[-1].splitlines() if line.lstrip().startswith("File ")]
    own = [frame for frame in frames if not any(mark in frame for mark in _LIBRARY) and "/bin/" not in frame]
    top = own[0].removeprefix("File ").replace('"', "").replace(", line ", ":") if own else ""
    return Stacks(text="\n\n".join(reversed(threads))[:20_000], top=top, rank=int(ranks[-1]) if ranks else None)
