"""Turns accumulation flags into windows: how many micro-batches went into each optimizer step."""

from __future__ import annotations

from collections.abc import Callable

from farm.events import Sync

Emit = Callable[[int, int | None], None]
"""Takes a window's size and its step."""

_RANKS_ASSUMED = 8


class OneRank:
    def __init__(self, every: int, emit: Emit) -> None:
        self._every, self._emit, self._size = every, emit, 0

    def add(self, flag: Sync) -> None:
        self._size += 1
        if flag.boundary or self._size > self._every + 64:
            size, self._size = self._size, 0
            self._emit(size, flag.step)

    def close(self, step: int | None) -> None:
        if self._size >= self._every:
            self._emit(self._size + 1, step)


class SharedPipe:
    """Flags from any number of ranks, interleaved in any way. Ratios stand in for counts."""

    def __init__(self, every: int, emit: Emit) -> None:
        self._every, self._emit = every, emit
        self._early: list[Sync] = []
        self._add: Callable[[Sync], None] | None = None
        self._one = OneRank(every, emit)
        self._shift = 0
        self._done: tuple[float, int] = -1, -2
        self._open: dict[tuple[float, int], list[int]] = {}
        self._ranks = 1
        self._credit = self._gap = self._run = self._shorts = 0
        self._gaps: list[int] = []

    def add(self, flag: Sync) -> None:
        if self._add is not None:
            self._add(flag)
        else:
            self._early.append(flag)
            self._learn_labels(last=False)

    def _learn_labels(self, last: bool) -> None:
        """The step beside a flag may count windows, count micro-batches, or be absent."""
        flag = self._early[-1]
        same = [each.boundary for each in self._early if each.step == flag.step]
        if flag.step is None:
            self._add = self._add_unlabelled
        elif len(set(same)) == 2:
            self._add, self._shift = self._add_by_window, int(same[0])
        elif last or len({each.step for each in self._early}) > 2 or len(same) > 64 * self._every:
            self._add = self._add_unlabelled if len(same) > 64 * self._every else self._add_by_micro_batch
        else:
            return
        for each in self._early:
            self._add(each)

    def _add_by_micro_batch(self, flag: Sync) -> None:
        if (label := (int(flag.epoch or 0), flag.step or 0)) > self._done:
            self._done = label
            self._one.add(flag)

    def _add_by_window(self, flag: Sync) -> None:
        label = int(flag.epoch or 0), (flag.step or 0) - self._shift * flag.boundary
        if label <= self._done:
            return
        tally = self._open.setdefault(label, [0, 0])
        tally[flag.boundary] += 1
        self._ranks = max(self._ranks, tally[1])
        if tally[0] > (self._every + 64) * max(_RANKS_ASSUMED, self._ranks):
            self._settle(label)
        while len(self._open) > 1:
            oldest = min(self._open)
            inside, boundaries = self._open[oldest]
            # Too many micro-batches may only mean that a rank is still inside the window.
            if inside > (self._every - 1) * boundaries and len(self._open) <= max(_RANKS_ASSUMED, 2 * self._ranks):
                break
            self._settle(oldest)

    def _settle(self, label: tuple[float, int]) -> None:
        inside, boundaries = self._open.pop(label)
        self._done = label
        size = inside / max(boundaries, 1) + 1
        self._emit(int(size) + (size > self._every and size % 1 > 0), label[1] + self._shift)

    def _add_unlabelled(self, flag: Sync) -> None:
        if not flag.boundary:
            self._credit, self._gap, self._run = self._credit + 1, self._gap + 1, 0
            if self._credit > self._every * max(8 * _RANKS_ASSUMED, 2 * self._ranks):
                self._emit(self._gap + 1 if self._gap >= self._every else self._every + 1, None)
            return
        self._gaps, self._gap, self._run = [*self._gaps[-3:], self._gap + 1], 0, self._run + 1
        if len(self._gaps) == 4 and len(set(self._gaps)) == 1 and self._gaps[0] > self._every:
            self._emit(self._gaps[0], None)
        elif self._credit >= self._every - 1:
            self._credit -= self._every - 1
            self._ranks, self._shorts = max(self._ranks, self._run), 0
            self._emit(self._every, None)
        else:
            size, self._credit = self._credit + 1, 0
            if self._shorts % self._ranks == 0:
                self._emit(size, None)
            self._shorts += 1

    @property
    def exact(self) -> bool:
        """Windows come one for each optimizer step."""
        return self._add != self._add_unlabelled or self._ranks == 1

    def close(self, step: int | None) -> None:
        if self._add is None and self._early:
            self._learn_labels(last=True)
        for label in sorted(self._open):
            inside, boundaries = self._open[label]
            if boundaries or label != max(self._open) or inside >= self._every * self._ranks:
                self._settle(label)
        if self._credit > (self._every - 1) * self._ranks or (self._credit and self._gaps and not self._gap):
            self._emit(max(*self._gaps, self._gap + 1, self._every + 1), step)
        self._one.close(step)
