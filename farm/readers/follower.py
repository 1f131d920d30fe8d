"""Follows a stage's metric files while they are written."""

from __future__ import annotations

from collections.abc import Sequence

from farm.events import Event


class FileFollower:
    def __init__(self, globs: Sequence[str], *, step_name: str | None = None) -> None:
        self._globs = globs

    def poll(self) -> list[Event]:
        return []

    def close(self) -> list[Event]:
        return []
