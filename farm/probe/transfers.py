"""Brings numbers from a GPU to the host without making the job wait. On a CPU they are used at once."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .hooks import Hook

_HOOK = Hook("late readings")
# A script may call `os._exit` because its GPU hangs, so that waits no longer than this.
_POLL_SECONDS, _EXIT_SECONDS = 0.02, 5
Use = Callable[[list[float]], None]


class _Queue:
    """Readings on their way, oldest first. Each has the CUDA event after which its values are on the host."""

    def __init__(self) -> None:
        self.clear()
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self.waiting: deque[tuple[Any, Hook, Sequence[Any], Use]] = deque()
        self._lock = threading.RLock()

    def add(self, hook: Hook, values: Sequence[Any], use: Use) -> None:
        on_gpu = [index for index, each in enumerate(values) if getattr(each, "is_cuda", False)]
        if not on_gpu and _sender is None:
            _use(use, values)
            return
        ready, copies = _begin_copy({index: values[index] for index in on_gpu}) if on_gpu else (None, {})
        self.waiting.append((ready, hook, [copies.get(index, each) for index, each in enumerate(values)], use))
        self.deliver(wait=False)

    def deliver(self, wait: bool) -> None:
        with self._lock:
            while self.waiting:
                ready, hook, values, use = self.waiting[0]
                if ready is not None and not ready.query():
                    if not wait:
                        return
                    ready.synchronize()
                self.waiting.popleft()
                hook.run(_use, use, values)


_readings, _outgoing = _Queue(), _Queue()
_sender: threading.Thread | None = None

read_later = _readings.add
"""`(hook, values, use)` calls `use` with the values as floats, in a later call of the job's if a GPU has them."""
send_later = _outgoing.add
"""The same for a `use` that only sends an event. A thread may call it, since the job may never call again."""


def flush(wait: bool = False) -> None:
    if _sender is not None:
        _outgoing.deliver(wait)
        _readings.deliver(wait)


def _use(use: Use, values: Sequence[Any]) -> None:
    use([float(value) for value in values])


def _begin_copy(values: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
    device = next(iter(values.values())).device
    by_dtype: dict[Any, dict[int, Any]] = {}
    for index, each in values.items():
        by_dtype.setdefault(each.dtype, {})[index] = each.to(device).reshape(())
    copies: dict[int, Any] = {}
    for alike in by_dtype.values():
        stacked = torch.stack(list(alike.values()))
        copies.update(zip(alike, stacked.to("cpu", non_blocking=True)))
    ready = torch.cuda.Event()
    ready.record(torch.cuda.current_stream(device))
    if _sender is None:
        _HOOK.run(_start_sender, stacked)
    return ready, copies


def _start_sender(on_device: Any) -> None:
    global _sender
    _sender = threading.Thread(target=_HOOK.run, args=(_keep_sending, on_device), name="farm", daemon=True)
    # Asking about an event from any thread would spoil the capture of a CUDA graph.
    _HOOK.wrap(torch.cuda, "CUDAGraph.capture_begin", _flush_first)
    # The processes that multiprocessing forks end this way, with no `atexit`.
    _HOOK.wrap(os, "_exit", functools.partial(_exit, os.getpid()))
    _sender.start()


def _keep_sending(on_device: Any) -> None:
    # A new thread begins on the first GPU, where CUDA would give every rank a context.
    with torch.cuda.device_of(on_device):
        while True:
            time.sleep(_POLL_SECONDS)
            _outgoing.deliver(wait=False)


def _flush_first(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _HOOK.run(flush, wait=True)
    return original(*args, **kwargs)


def _exit(pid: int, original: Any, /, *args: Any, **kwargs: Any) -> None:
    if os.getpid() == pid:
        _HOOK.run(_flush_briefly)
    original(*args, **kwargs)


def _flush_briefly() -> None:
    waiter = threading.Thread(target=_HOOK.run, args=(flush, True), daemon=True)
    waiter.start()
    waiter.join(_EXIT_SECONDS)
