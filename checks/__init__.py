"""The checks, one a file. These names are the public API for writing your own: see docs/checks.md."""

from typing import TYPE_CHECKING, Any

from farm.model.context import Ending
from farm.series.names import Kind
from farm.series.stream import Series

if TYPE_CHECKING:
    from farm.checks.base import Check, Settings

__all__ = ["Check", "Ending", "Kind", "Series", "Settings"]


def __getattr__(name: str) -> Any:
    # Runners need only `context`, and pydantic would double the time that they take to import the farm.
    if name not in __all__:
        raise AttributeError(name)
    from farm.checks import base

    return getattr(base, name)
