"""Which step a stage is at."""

from typing import Literal

from farm.channel import step_origin

Basis = Literal["script", "probe", "counted"]


class Clock:
    """Follows the script's step numbers if it has any, or else the probe's updates, or else a count of losses."""

    def __init__(self, from_step: int | None) -> None:
        self.step: int | None = None
        """The highest step so far."""
        self.first_step: int | None = None
        self.basis: Basis | None = None
        self.moved_at: float | None = None
        """When any source last gave a new step."""
        self._from_step = from_step
        self._second_step: int | None = None
        self._first_at: float | None = None
        self._last_at: float | None = None
        self._followed: int | None = None
        self._latest: dict[int, int] = {}

    def advance(self, step: int, basis: Basis, preference: int, time: float | None) -> None:
        """Takes a step from one source. The source with the lowest `preference` sets the clock."""
        if self._latest.get(preference) != step:
            self._latest[preference] = step
            self.moved_at = time
        if self._followed is None or preference < self._followed:
            self._followed, self.basis = preference, basis
            self.step, self.first_step, self._second_step = step, step, None
            self._first_at = self._last_at = time
        elif preference == self._followed and self.step is not None and step > self.step:
            self.step, self._last_at = step, time
            if self._second_step is None:
                self._second_step = step

    @property
    def step_seconds(self) -> float:
        steps = (self.step or 0) - (self.first_step or 0)
        return ((self._last_at or 0) - (self._first_at or 0)) / steps if steps > 0 else 0.0

    @property
    def steps_run(self) -> int:
        """Steps since this stage began."""
        if self.step is None or self.first_step is None:
            return 0
        if self._from_step is not None:
            return self.step - self._from_step
        return self.step - step_origin(self.first_step, self._second_step)
