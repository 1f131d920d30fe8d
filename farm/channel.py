"""The way from a job's process to its runner. Standard library only, Python 3.9 and later.

Events are appended to a file, so a writer never waits and a killed one loses nothing. A byte on a
named pipe then wakes the runner.
"""

from __future__ import annotations

import json
import os
import sys
import time
from math import isfinite
from typing import Any

FOLDER_VARIABLE = "FARM_CHANNEL"
EXIT_AFTER_VARIABLE = "FARM_EXIT_AFTER"
FROM_STEP_VARIABLE = "FARM_FROM_STEP"
EVENTS, BELL, STOP, COOPERATES = "events", "bell", "stop", "cooperates"
STACKS, REFUSAL = "stacks", "refusal"
# A real-time signal, which no trainer or launcher uses.
STACKS_SIGNAL = 49

QUIET_SECONDS = 0.005

_FLOAT_ONLY = frozenset([float])
_encode = json.JSONEncoder(separators=(",", ":")).encode


def step_origin(first: int, second: int | None) -> int:
    """The step before a stage's first, given the first two that it logged."""
    interval = 1 if second is None else second - first
    return max(first - interval, min(first - 1, 0))


def rank() -> int | None:
    """This process's global rank, where a launcher or torch has given it one."""
    text = os.environ.get("RANK", "")
    if text.isdecimal():
        return int(text)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank())
    return None


class _Channel:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.events = os.open(os.path.join(folder, EVENTS), os.O_WRONLY | os.O_APPEND)
        # Opened for reading too, so that a write can never raise SIGPIPE.
        self.bell = os.open(os.path.join(folder, BELL), os.O_RDWR | os.O_NONBLOCK)
        self.first_steps: list[int] = []
        self.last_step = 0
        self.quiet_until = 0.0
        self.layouts: dict[tuple[str, ...], str] = {}
        self.cooperates = False

    def write(self, line: str) -> None:
        try:
            os.write(self.events, line.encode())
            # Waking a process costs more than all the rest, and the runner looks once more after each ring.
            if (now := time.monotonic()) > self.quiet_until:
                self.quiet_until = now + QUIET_SECONDS
                os.write(self.bell, b"!")
        except BlockingIOError:
            pass
        except OSError as error:
            _give_up(error)

    def report(self, step: int, metrics: dict[str, Any]) -> None:
        self.last_step = step
        if len(self.first_steps) < 2 and (not self.first_steps or step > self.first_steps[0]):
            self.first_steps.append(step)
        values = tuple(metrics.values())
        if _FLOAT_ONLY.issuperset(map(type, values)) and isfinite(sum(values)):
            layout = self.layouts.get(names := tuple(metrics)) or self.lay_out(names)
            self.write(layout % (step, time.monotonic_ns(), *values))
        else:
            send({"type": "Metrics", "source": "report", "step": step, "values": numbers(metrics), "rank": rank()})

    def lay_out(self, names: tuple[str, ...]) -> str:
        """The usual report as a format, which is several times quicker than the JSON encoder."""
        values = ",".join(_encode(name).replace("%", "%%") + ":%r" for name in names)
        layout = f'{{"type":"Metrics","source":"report","step":%d,"time":%de-9,"values":{{{values}}},'
        layout += f'"rank":{_encode(rank())}}}\n'
        if len(self.layouts) < 64:
            self.layouts[names] = layout
        return layout

    def should_stop(self) -> bool:
        if not self.cooperates:
            self.cooperates = True
            os.close(os.open(os.path.join(self.folder, COOPERATES), os.O_WRONLY | os.O_CREAT))
        limit = os.environ.get(EXIT_AFTER_VARIABLE)
        if limit and self.first_steps:
            # Counted here, so that every rank that reports gets the same answer at the same step.
            first, second = [*self.first_steps, None][:2]
            origin = os.environ.get(FROM_STEP_VARIABLE) or step_origin(first or 0, second)
            return self.last_step - int(origin) >= int(limit)
        return os.path.exists(os.path.join(self.folder, STOP))


_channel: _Channel | None = None
_opened = False


def _open() -> _Channel | None:
    global _channel, _opened
    if not _opened:
        _opened = True
        if os.environ.get(FOLDER_VARIABLE):
            try:
                _channel = _Channel(os.environ[FOLDER_VARIABLE])
            except OSError as error:
                _give_up(error)
    return _channel


def _after_fork() -> None:
    """A child may become another rank."""
    if _channel is not None:
        _channel.layouts = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _give_up(error: OSError) -> None:
    global _channel
    _channel = None
    print(f"farm: this process cannot reach its runner and reports nothing more ({error})", file=sys.stderr)


def send(event: dict[str, Any]) -> None:
    """Sends one event of `farm.events` as its fields, with `type`. Adds `time` if it is absent."""
    channel = _channel or _open()
    if channel is not None:
        if "time" not in event:
            event["time"] = time.monotonic()
        channel.write(_encode(event) + "\n")


def numbers(metrics: dict[Any, Any], prefix: str = "") -> dict[str, float]:
    """The values that are numbers. Nested names are joined with a slash."""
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
    """Gives the farm one step's metrics: numbers, flags or one-element tensors. A no-op outside it."""
    channel = _channel or _open()
    if channel is not None:
        channel.report(int(step), metrics)


def should_stop() -> bool:
    """True once the stage's `exit_after` is reached: save, then exit. Always False outside the farm."""
    channel = _channel or _open()
    try:
        return channel is not None and channel.should_stop()
    except OSError as error:
        _give_up(error)
        return False
