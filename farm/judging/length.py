"""Decides when a stage has reached its `exit_after`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from farm.checks.base import Check
from farm.model.context import StageInfo
from farm.series.clock import Clock


class StageLength:
    """In the trial of `farm init`, `exit_after` doubles until the checks have enough to judge.

    A step may be an update, a token or a move in an environment, so no fixed number of steps suits every script.
    """

    def __init__(self, stage: StageInfo, clock: Clock) -> None:
        self._written = self._stage = stage
        self._clock = clock
        self._may_grow = stage.open_ended
        self._first_extended_at: int | None = None

    @property
    def exit_after(self) -> int | None:
        return self._stage.exit_after

    @property
    def reached(self) -> bool:
        return self._stage.is_cut_short(self._clock.step, self._clock.steps_run)

    def extend_if_needed(self, checks: Sequence[Check[Any]]) -> None:
        if not self._may_grow or not self.reached:
            return
        self._may_grow = any(check.needs_more_steps() for check in checks)
        if self._may_grow and self._first_extended_at is None:
            self._first_extended_at = self._clock.step
        while self._may_grow and self.reached:
            self._stage = replace(self._stage, exit_after=2 * (self.exit_after or 1))

    def ended_at_its_bound(self) -> bool:
        """Call this for a stage that exited by itself. `farm.should_stop` knows only the first bound, and obeys it."""
        if self._first_extended_at is not None and self._clock.step == self._first_extended_at:
            self._stage = self._written
        return self.reached
