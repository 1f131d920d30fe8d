"""An error of the probe's own turns it off, and never reaches the job."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from .. import channel

_on = True


def safely(work: Callable[..., Any], *arguments: Any) -> Any:
    global _on
    if not _on:
        return None
    try:
        return work(*arguments)
    except Exception as error:
        _on = False
        message = f"the probe met an error and is off from here on ({type(error).__name__}: {str(error)[:200]})"
        print(f"farm: {message}", file=sys.stderr)
        send("Notice", message=message)
        return None


def send(kind: str, **fields: Any) -> None:
    channel.send({"type": kind, "rank": channel.rank(), **fields})


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """Replaces a function or method with `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    setattr(owner, name, wrapper)
    return wrapper


def after(owner: Any, name: str, observe: Callable[..., Any]) -> Any:
    """Calls `observe(result, ...)` with the arguments of each call, once it has returned."""

    def around(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        safely(lambda: observe(result, *arguments, **keywords))
        return result

    return wrap(owner, name, around)
