"""Lets several parts of the probe hear of one call in the job, which is then wrapped only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .hooks import Hook


class Topic:
    """Each listener runs under its own hook, so one that fails does not silence the others."""

    def __init__(self) -> None:
        self.listeners: tuple[tuple[Hook, Callable[..., Any]], ...] = ()

    def subscribe(self, hook: Hook, listener: Callable[..., Any]) -> None:
        if (hook, listener) not in self.listeners:
            self.listeners += ((hook, listener),)

    def unsubscribe(self, listener: Callable[..., Any]) -> None:
        self.listeners = tuple(each for each in self.listeners if each[1] != listener)

    def publish(self, *args: Any) -> None:
        for hook, listener in self.listeners:
            hook.run(listener, *args)
