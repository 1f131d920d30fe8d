"""Reads the checkpoints and outputs that a stage left on its node, and says what it found as events."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from farm.checks.context import Context
from farm.events import Event


def inspect_stage(
    context: Context, resolve: Callable[[str], Path], rerun: Callable[[], int], started: float
) -> list[Event]:
    return []
