"""Environment variables that several layers set."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

IMPORT_FOLDER = Path(__file__).parents[2]
"""From this working directory, `python -m farm` finds this package, and no user's `farm.py` or folder."""
QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
"""These keep a one-node Ray on loopback, with no usage reports. Ray reads the first when it is imported."""
RAY_MARK_VARIABLE = "FARM_EMBEDDED_RAY"
"""Marks the processes of one embedded Ray, so that none of them is left behind."""
OWN_THREADS_VARIABLE = "FARM_OWN_THREADS"
"""Is set on a node whose OMP_NUM_THREADS came from the user, and not from Ray."""


@contextmanager
def changed_environment(changes: Mapping[str, str], also_restore: tuple[str, ...] = ()) -> Iterator[None]:
    names = (*changes, *also_restore)
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
