"""What follows a run as it goes."""

from __future__ import annotations

from pathlib import Path

from farm.model.result import StageResult


class Observer:
    """`changed` and `has_checkpoint` run on the driver's loop, and must return at once."""

    def changed(self, job: str, stage: StageResult) -> None:
        """A stage has a new status, or a new reason for it."""

    def has_checkpoint(self, stage: StageResult, path: Path) -> None:
        """A passing stage's final checkpoint can be read here."""

    def refresh(self) -> None:
        """Called a few times a second, on a thread of its own."""

    def close(self) -> None:
        """The run has its final status."""

    def published(self) -> None:
        """The run ended without an error of the farm's, and its reports have been written."""
