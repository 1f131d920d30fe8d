"""The checks, one in each file. These names are the public API for writing your own: see docs/own-checks.md."""

from farm.checks.base import Check, Settings
from farm.model.context import Ending
from farm.series.names import Kind
from farm.series.stream import Series

__all__ = ["Check", "Ending", "Kind", "Series", "Settings"]
