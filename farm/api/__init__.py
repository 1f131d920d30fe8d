"""The farm as a library. See docs/api.md.

These functions print nothing, and leave the working directory and signal handlers alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Cause, Finding
from farm.util.errors import FarmError, InputError

if TYPE_CHECKING:
    from farm.api.saved_files import check
    from farm.api.sweeps import run
    from farm.api.trends import HistoryRow, history
else:
    # These are imported on first use, so that checking a log does not wait for the code that runs a suite.
    _MODULES = {"check": "saved_files", "run": "sweeps", "history": "trends", "HistoryRow": "trends"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__all__ = [
    "Cause",
    "FarmError",
    "Finding",
    "HistoryRow",
    "InputError",
    "JobResult",
    "RunResult",
    "StageResult",
    "check",
    "history",
    "run",
]
