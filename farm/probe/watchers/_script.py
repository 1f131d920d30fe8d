"""Reads from the user's source and variables what the script means to do. None of its code is run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from .. import sources

_SETTINGS = re.compile(r"args|cfg|conf|opt|hparams|params|settings|flags", re.IGNORECASE)


def settings(pattern: str) -> list[Any]:
    """The values of the user's variables with such a name, and of such entries in `args` or `config`."""
    return [value for name, value in _variables() if isinstance(name, str) and re.fullmatch(pattern, name, re.I)]


def _variables() -> Iterator[tuple[Any, Any]]:
    for name, value in sources.user_variables().items():
        yield name, value
        if isinstance(name, str) and _SETTINGS.search(name):
            yield from list(_entries(value).items())[:500]


def _entries(value: Any) -> dict[Any, Any]:
    if issubclass(type(value), dict):
        return dict(dict.items(value))
    try:
        # This goes round any `__getattr__` of the user's.
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
