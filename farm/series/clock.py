"""Which step a stage is at."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from farm.channel import step_origin

Basis = Literal["script", "probe", "counted"]


@dataclass
class _Count:
    """The steps that one source has given."""

    basis: Basis
    first_step: int
    first_at: float | None
    step: int
    last_at: float | None
    second_step: int | None = None
    interval: int = 1
    """The most steps that it has moved at once."""
    is_lost: bool = False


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
        self._counts: dict[int, _Count] = {}
        self._followed: _Count | None = None
        self._latest: dict[int, int] = {}
        self._has_lost_a_hook = False
        self._updates_before = 0
        self._script_counts_updates = False

    def continue_from(self, update: int, script_counts_updates: bool) -> None:
        """Takes the update that a resumed run continues, which is far above a `from_step` that counts epochs."""
        if update > (self._from_step or 0) + 1:
            self._updates_before, self._script_counts_updates = update, script_counts_updates

    def advance(self, step: int, basis: Basis, preference: int, time: float | None) -> None:
        """Takes a step from one source. The source with the lowest `preference` sets the clock."""
        if self._latest.get(preference) != step:
            self._latest[preference] = step
            self.moved_at = time
        count = self._counts.get(preference)
        if count is None:
            self._counts[preference] = _Count(basis, step, time, step, time)
        elif step > count.step:
            count.second_step = step if count.second_step is None else count.second_step
            count.interval = max(count.interval, step - count.step)
            # Another rank or another hook may keep a source going.
            count.step, count.last_at, count.is_lost = step, time, False
        else:
            return
        self._follow()

    def lose(self, preferences: Iterable[int]) -> None:
        """Marks sources whose hook has failed. The next best source takes over once it has got further."""
        self._has_lost_a_hook = True
        for preference in self._counts.keys() & preferences:
            self._counts[preference].is_lost = True
        self._follow()

    def _follow(self) -> None:
        followed = None
        for preference in sorted(self._counts):
            count = self._counts[preference]
            if followed is None or count.step > followed.step:
                followed = count
            if not count.is_lost:
                break
        if followed is not None:
            self._followed, self.basis = followed, followed.basis
            self.step, self.first_step = followed.step, followed.first_step

    @property
    def is_blind(self) -> bool:
        """True if failed hooks have left no source of steps."""
        return self._has_lost_a_hook and all(count.is_lost for count in self._counts.values())

    def may_have_missed(self, step: int) -> bool:
        """True if a failed hook may have hidden that the stage reached this step."""
        working = [count for _, count in sorted(self._counts.items()) if not count.is_lost]
        if not self._has_lost_a_hook or not working:
            return self._has_lost_a_hook
        best = working[0]
        has_taken_over = best is not self._counts[min(self._counts)]
        return best.basis == "counted" or (has_taken_over and best.step + best.interval > step)

    @property
    def step_seconds(self) -> float:
        count = self._followed
        if count is None or count.step == count.first_step:
            return 0.0
        return ((count.last_at or 0) - (count.first_at or 0)) / (count.step - count.first_step)

    @property
    def _began_again(self) -> bool:
        """True if a resumed script counts from its own start. The `resume` check judges whether it really went on."""
        count = self._followed
        if count is None or count.first_step >= (self._from_step or 0) - 1:
            return False
        return step_origin(count.first_step, count.second_step) <= 0

    @property
    def reached(self) -> int | None:
        """The highest step so far, counted from the start of training."""
        if (update := self.last_update) is not None:
            return update
        return (self._from_step or 0) + self.steps_run if self._began_again else self.step

    @property
    def last_update(self) -> int | None:
        """The updates since the start of training, if the stage's steps are updates but leave out earlier ones."""
        probe = next((count for count in self._counts.values() if count.basis == "probe"), None)
        if probe is None or probe.is_lost or not self._updates_before:
            return None
        is_relative = self._script_counts_updates and (self.first_step or 0) < self._updates_before - 1
        if self.basis != "probe" and not is_relative:
            return None
        return self._updates_before + probe.step - (self._from_step or 0)

    @property
    def steps_run(self) -> int:
        """Steps since this stage began."""
        if (count := self._followed) is None:
            return 0
        if self._from_step is not None and not self._began_again:
            return count.step - self._from_step
        return count.step - step_origin(count.first_step, count.second_step)
