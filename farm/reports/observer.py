"""The interface for displays and uploads that follow a run while it goes."""

from pathlib import Path

from farm.model.result import StageResult


class Observer:
    """`changed` and `has_checkpoint` are called on the driver's event loop, so they must not block."""

    def changed(self, job: str, stage: StageResult) -> None:
        """Called when a stage has a new status, or a new reason for it."""

    def has_checkpoint(self, stage: StageResult, path: Path) -> None:
        """Called when a passing stage's final checkpoint can be read at `path`."""

    def refresh(self) -> None:
        """Called a few times a second, on a thread of its own."""

    def close(self) -> None:
        """Called when the run has its final status."""

    def published(self) -> None:
        """Called last, once the reports are written, unless the run ended with an exception."""
