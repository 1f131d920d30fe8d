"""Sends what a script gives to its framework's logger, with the step and before any rounding."""

from __future__ import annotations

import sys
from typing import Any

from .. import channel
from .hooks import Hook, send


def send_logged(hook: Hook, source: str, step: int | None, logged: dict[Any, Any]) -> None:
    on_gpu = {str(name): value for name, value in logged.items() if getattr(value, "is_cuda", False)}
    values = channel.numbers({name: value for name, value in logged.items() if str(name) not in on_gpu})
    on_gpu = {name: value for name, value in on_gpu.items() if value.numel() == 1}

    def send_all(numbers: list[float]) -> None:
        send("Metrics", source=source, step=step, values={**values, **dict(zip(on_gpu, numbers))})

    if "torch" not in sys.modules:
        send_all([])
    elif values or on_gpu:
        from . import tensors, transfers

        transfers.send_later(hook, [tensors.local(value) for value in on_gpu.values()], send_all)
