"""Turns accumulation flags into windows: how many micro-batches went into each optimizer step."""

from collections.abc import Callable

from farm.events import Sync

Emit = Callable[[int, int | None], None]
"""Takes a window's size and its step."""

_RANKS_ASSUMED, _MAX_RANKS = 8, 64
# The short last windows of epochs may lower the mean window size to this share of the usual.
_MIN_MEAN = 0.8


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
    """Reads flags that any number of ranks print to one pipe. A window's size is all flags divided by true ones."""

    def __init__(self, every: int, emit: Emit) -> None:
        self._every, self._emit = every, emit
        self._early: list[Sync] = []
        self._add: Callable[[Sync], None] | None = None
        self._one = OneRank(every, emit)
        self._shift = 0
        self._done: tuple[float, int] = -1, -2
        self._open: dict[tuple[float, int], list[int]] = {}
        self._doubted: dict[tuple[float, int], list[int]] = {}
        """Windows with too many micro-batches, perhaps only because a slower rank has not finished them yet."""
        self._ranks = 1
        self._single_rank: bool | None = None
        self._unlabelled = _Unlabelled(every, emit)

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
            self._add = self._unlabelled.add
        elif len(set(same)) == 2:
            self._add, self._shift = self._add_by_window, int(same[0])
        elif last or len({each.step for each in self._early}) > 2 or len(same) > 64 * self._every:
            self._add = self._unlabelled.add if len(same) > 64 * self._every else self._add_by_micro_batch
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
            self._single_rank = False
            if counts := self._doubted.get(label):
                counts[flag.boundary] += 1
                if not self._is_long(counts):
                    del self._doubted[label]
            return
        counts = self._open.setdefault(label, [0, 0])
        counts[flag.boundary] += 1
        self._ranks = max(self._ranks, counts[1])
        if counts[0] > (self._every + 64) * max(_RANKS_ASSUMED, self._ranks):
            self._emit_window(label, self._open)
        while len(self._open) > 1:
            self._on_window_passed(min(self._open))

    def _is_long(self, counts: list[int]) -> bool:
        return counts[0] > (self._every - 1) * counts[1]

    def _on_window_passed(self, label: tuple[float, int]) -> None:
        """Closes a window, or marks it as doubtful, once some rank has moved on to a later one."""
        if self._is_long(self._open[label]) and not (self._single_rank and self._ranks == 1):
            self._done, self._doubted[label] = label, self._open.pop(label)
            self._emit(self._every, label[1] + self._shift)
            if len(self._doubted) > max(_RANKS_ASSUMED, 2 * self._ranks):
                self._emit_window(min(self._doubted), self._doubted)
        else:
            # A second rank would have shown up in the first window, or will send its flags late.
            self._single_rank = not self._doubted if self._single_rank is None else self._single_rank
            self._emit_window(label, self._open)

    def _emit_window(self, label: tuple[float, int], among: dict[tuple[float, int], list[int]]) -> None:
        inside, boundaries = among.pop(label)
        self._done = max(self._done, label)
        size = inside / max(boundaries, 1) + 1
        self._emit(int(size) + (size > self._every and size % 1 > 0), label[1] + self._shift)

    def close(self, step: int | None) -> None:
        if self._add is None and self._early:
            self._learn_labels(last=True)
        for label in sorted(self._doubted):
            self._emit_window(label, self._doubted)
        for label in sorted(self._open):
            inside, boundaries = self._open[label]
            if boundaries or label != max(self._open) or inside >= self._every * self._ranks:
                self._emit_window(label, self._open)
        self._unlabelled.close(step)
        self._one.close(step)


class _Unlabelled:
    """Reads flags that have no step. Once ranks are seen to interleave, only the totals can be judged."""

    def __init__(self, every: int, emit: Emit) -> None:
        self._every, self._emit = every, emit
        self._flags = self._boundaries = self._gap = 0
        self._unassigned = 0
        """Micro-batches that no boundary has accounted for yet."""
        self._gaps: set[int] = set()
        self._interleaved = False

    def add(self, flag: Sync) -> None:
        every = self._every
        self._flags, self._gap, self._unassigned = self._flags + 1, self._gap + 1, self._unassigned + 1
        if self._unassigned > every * _MAX_RANKS:
            self._emit(max(self._gap, every + 1), None)
        if not flag.boundary:
            return
        gap, self._gap, self._unassigned = self._gap, 0, max(self._unassigned - every, 0)
        self._boundaries += 1
        self._interleaved |= gap > every
        if len(self._gaps) < 2:
            self._gaps.add(gap)
        if not self._interleaved or (len(self._gaps) == 1 and self._boundaries >= 4):
            self._emit(gap, None)
        elif self._boundaries >= 24 and self._flags < _MIN_MEAN * every * self._boundaries:
            for _ in range(2):
                self._emit(min(round(self._flags / self._boundaries), every - 1), None)
        elif self._flags - self._boundaries >= (every - 1) * self._boundaries:
            self._emit(every, None)

    def close(self, step: int | None) -> None:
        unfinished = self._gap and self._unassigned < self._every * (_RANKS_ASSUMED if self._interleaved else 1)
        if self._unassigned and not unfinished:
            self._emit(max(round(self._flags / max(self._boundaries, 1)), self._every + 1), step)
