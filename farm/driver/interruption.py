"""A request to stop, which any thread or signal handler may make."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class Interruption:
    def __init__(self) -> None:
        self.reason = ""
        self._listeners: list[tuple[asyncio.AbstractEventLoop, Callable[[str], None]]] = []

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        for loop, listener in list(self._listeners):
            # The loop may have closed since the list was copied.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(listener, self.reason)

    @contextmanager
    def calling(self, listener: Callable[[str], None]) -> Iterator[None]:
        """While the block runs, a request calls `listener` on this event loop. So does one that came before."""
        entry = asyncio.get_running_loop(), listener
        self._listeners.append(entry)
        if self.reason:
            listener(self.reason)
        try:
            yield
        finally:
            self._listeners.remove(entry)
