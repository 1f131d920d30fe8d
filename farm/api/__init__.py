"""The farm as a library. See docs/api.md.

These functions print nothing, and leave the working directory and signal handlers alone.
"""

from farm.api.saved_files import check
from farm.api.sweeps import run
from farm.api.trends import HistoryRow, history
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Cause, Finding
from farm.util.errors import FarmError, InputError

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
