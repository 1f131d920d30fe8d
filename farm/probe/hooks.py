"""Attaches the probe's code to a framework's, so that an error in ours turns off one hook and never reaches the job."""

import functools
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import channel

# The signals that are measured at optimizer steps. The others are `loads`, `saves` and `script_metrics`.
STEP_SIGNALS = ("steps", "loss", "grad_norm", "backwards", "memory", "parameters", "replicas", "fingerprints")
# Several hooks contribute to each step signal. Once one has failed the value would be wrong, so it is not sent.
lost: set[str] = set()
# These are called after any failure, to withdraw events that only a later event would have put right.
failure_listeners: list[Callable[[], None]] = []


def send(event_type: str, **fields: Any) -> None:
    channel.send({"type": event_type, "rank": channel.rank(), **fields})


class Hook:
    """A part of the probe that can fail by itself. `signals` are those that cannot be trusted without it."""

    def __init__(self, name: str, *signals: str) -> None:
        self._name, self._signals, self._failed = name, signals, False

    @property
    def on(self) -> bool:
        """False once it has failed, or once other failures have cost all of its signals."""
        return not (self._failed or (lost and self._signals and lost.issuperset(self._signals)))

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns what `work` returns, or None if the hook is off or fails now. Never give it the job's own code."""
        try:
            return work(*args, **kwargs) if self.on else None
        except Exception as error:
            self._failed = True
            lost.update(signal for signal in self._signals if signal in STEP_SIGNALS)
            reason = type(error).__name__
            with suppress(Exception):
                reason = textwrap.shorten(f"{reason}: {error}", 200, placeholder=" ...")
            with suppress(Exception):
                for listener in failure_listeners:
                    listener()
                send("HookFailed", hook=self._name, signals=self._signals, error=reason)
                print(f"farm: the probe's {self._name} hook failed and is now off ({reason})", file=sys.stderr)
            return None

    def wrap(self, root: Any, path: str, around: Callable[..., Any]) -> None:
        """Replaces the function at a dotted path with `around(original, ...)`, which must guard its own work."""

        def replace() -> None:
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, root)
            original = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs)

            setattr(owner, name, wrapper)

        self.run(replace)

    def after(self, root: Any, path: str, observe: Callable[..., Any]) -> None:
        """Calls `observe(result, *args, **kwargs)` each time that the function at a dotted path returns."""

        def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.run(observe, result, *args, **kwargs)
            return result

        self.wrap(root, path, around)
