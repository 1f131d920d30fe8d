"""Carries events from a job's process to its runner. Standard library only, Python 3.9 and later.

Events are appended to a file, so a writer never waits and a killed one loses nothing. A byte on a
named pipe then wakes the runner.
"""

from __future__ import annotations

import errno
import functools
import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

FOLDER_VARIABLE = "FARM_CHANNEL"
EXIT_AFTER_VARIABLE = "FARM_EXIT_AFTER"
FROM_STEP_VARIABLE = "FARM_FROM_STEP"
# The files in the channel's folder.
EVENTS_FILE, WAKEUP_PIPE, STOP_FILE, POLLS_STOP_FILE = "events", "bell", "stop", "cooperates"
STACKS_FOLDER, ISOLATION_ERROR_FILE, SAVES_FILE = "stacks", "refusal", "saves"
# This goes down the pipe, which needs no room on the disk, if an event could not be written.
LOST_EVENT = b"?"
# A real-time signal, which no trainer or launcher uses.
STACKS_SIGNAL = 49
# Before a stop, these ask the recorder for one more pass, or only for the state as it is.
RECORD_SIGNAL, SNAPSHOT_SIGNAL = 50, 51
# The runner is woken at most this often. It reads once more this long after each wake-up.
WAKEUP_INTERVAL = 0.005

_encode = json.JSONEncoder(separators=(",", ":")).encode


def step_origin(first: int, second: int | None) -> int:
    """Returns the step that a stage started from, given the first two steps that it logged."""
    interval = 1 if second is None else second - first
    return max(first - interval, min(first - 1, 0))


def rank() -> int | None:
    """Returns this process's global rank, if a launcher or torch has given it one."""
    text = os.environ.get("RANK", "")
    if text.isdecimal():
        return int(text)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank())
    return None


class _Channel:
    def __init__(self) -> None:
        self.folder = os.environ.get(FOLDER_VARIABLE, "")
        self.connected = bool(self.folder)
        self.first_steps: list[int] = []
        self.last_step = 0
        self.next_wakeup = 0.0
        self.asked_about_stopping = False
        try:
            if self.connected:
                self.events = os.open(os.path.join(self.folder, EVENTS_FILE), os.O_WRONLY | os.O_APPEND)
                # The pipe is opened for reading too, so that a write can never raise SIGPIPE.
                self.wakeup = os.open(os.path.join(self.folder, WAKEUP_PIPE), os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            self.disconnect(error)

    def disconnect(self, error: OSError) -> None:
        self.connected = False
        print(f"farm: this process cannot reach its runner and will report nothing more ({error})", file=sys.stderr)

    def send(self, event: dict[str, Any]) -> None:
        now = time.monotonic()
        event.setdefault("time", now)
        line = (_encode(event) + "\n").encode()
        try:
            if os.write(self.events, line) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if now > self.next_wakeup:
                self.next_wakeup = now + WAKEUP_INTERVAL
                os.write(self.wakeup, b"!")
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with suppress(OSError):
                    os.write(self.wakeup, LOST_EVENT)
            self.disconnect(error)

    def report(self, step: int, metrics: dict[str, Any]) -> None:
        self.last_step = step
        if len(self.first_steps) < 2 and (not self.first_steps or step > self.first_steps[0]):
            self.first_steps.append(step)
        self.send({"type": "Metrics", "source": "report", "step": step, "values": numbers(metrics), "rank": rank()})

    def should_stop(self) -> bool:
        if not self.asked_about_stopping:
            self.asked_about_stopping = True
            try:
                # This file tells the runner that the script will stop by itself when asked.
                os.close(os.open(os.path.join(self.folder, POLLS_STOP_FILE), os.O_WRONLY | os.O_CREAT))
            except OSError as error:
                self.disconnect(error)
                return False
        limit = os.environ.get(EXIT_AFTER_VARIABLE)
        if limit and self.first_steps:
            # Steps are counted here and not by the runner, so that every rank gets the same answer at the same step.
            first, second = [*self.first_steps, None][:2]
            origin = os.environ.get(FROM_STEP_VARIABLE) or step_origin(first or 0, second)
            return self.last_step - int(origin) >= int(limit)
        return os.path.exists(os.path.join(self.folder, STOP_FILE))


_channel = functools.cache(_Channel)


def send(event: dict[str, Any]) -> None:
    """Sends one of `farm.events`, given as its fields and its `type`. Adds `time` if it is absent."""
    if _channel().connected:
        _channel().send(event)


def numbers(metrics: dict[Any, Any], prefix: str = "") -> dict[str, float]:
    """Returns the values that are numbers. Nested names are joined with a slash."""
    found = {}
    for name, value in metrics.items():
        if type(value) is float:
            found[f"{prefix}{name}"] = value
        elif isinstance(value, dict):
            found.update(numbers(value, f"{prefix}{name}/"))
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            found[f"{prefix}{name}"] = float(value.lower() == "true")
        else:
            try:
                found[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                continue
    return found


def report(step: int, **metrics: Any) -> None:
    """Gives the farm one step's metrics: numbers, flags or one-element tensors. Does nothing outside the farm."""
    if _channel().connected:
        _channel().report(int(step), metrics)


def should_stop() -> bool:
    """True once the stage's `exit_after` is reached, when the script should save and exit. False outside the farm."""
    return _channel().connected and _channel().should_stop()
