"""Tells how far into a run each row of a saved file is, and sorts the rows by that."""

import math
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from typing import Any

from farm.readers.row_store import RowStore
from farm.series.names import Kind, classify

_MAIN_KINDS = (Kind.LOSS, Kind.REWARD, Kind.EVAL_LOSS, Kind.EVAL)


def main_name(names: Collection[str], loss: str | None) -> str | None:
    """Returns the metric by which a run's progress is followed: its loss, or else the nearest thing to one."""
    if loss in names:
        return loss
    ranked = [
        (_MAIN_KINDS.index(kind), rank, name)
        for name in names
        for kind, rank in [classify(name)]
        if kind in _MAIN_KINDS
    ]
    return min(ranked, key=lambda each: each[:2])[2] if ranked else None


class MainRows:
    """The rows that hold the main metric, and how far into the run each is."""

    def __init__(self, store: RowStore, rows: Sequence[int], loss: str | None, *, any_name: bool = False) -> None:
        shapes = dict.fromkeys(map(store.shape, rows))
        names = dict.fromkeys(name for shape in shapes for name in shape.names)
        self.name = main_name(names, loss) or next(reversed(names), "")
        self.kind = Kind.LOSS if self.name == loss else classify(self.name)[0]
        # Two runs may call their losses by different names.
        wanted = {self.name} | {name for name in names if any_name and classify(name)[0] is self.kind}
        chosen = {shape for shape in shapes if wanted.intersection(shape.names)}
        rank = min((shape.rank or 0 for shape in chosen), default=0)
        self.rows = [row for row in rows if store.shape(row) in chosen and (store.shape(row).rank or 0) == rank]
        self.has_steps = any(store.step(row) is not None for row in self.rows)
        if self.has_steps:
            self.rows = [row for row in self.rows if store.step(row) is not None]
        self._store, self._epoch = store, next((name for name in names if classify(name)[0] is Kind.EPOCH), "")
        epochs = [store.value(row, self._epoch) for row in self.rows] if self._epoch else [None]
        self.has_epochs = all(epoch is not None and math.isfinite(epoch) for epoch in epochs)
        self.by_epoch = self.has_epochs
        """True if the step alone does not tell how far the run is."""
        if self.has_epochs and self.has_steps:
            by_step = sorted(zip(map(store.step, self.rows), epochs, strict=True))
            self.by_epoch = any(later[1] < earlier[1] for earlier, later in pairwise(by_step))  # type: ignore[operator]
        self.places = [self.place(row) for row in self.rows] if self.has_steps or self.has_epochs else []

    def place(self, row: int) -> Any:
        """Returns a value by which rows can be sorted, or None if the row lacks its step or its epoch."""
        step = self._store.step(row) if self.has_steps else 0
        if not self.by_epoch or step is None:
            return step
        epoch = self._store.value(row, self._epoch)
        return None if epoch is None else (epoch, step)

    def values(self, rows: Sequence[int]) -> list[float]:
        return [value for row in rows if (value := self._store.value(row, self.name)) is not None]


def has_each_place_once(places: Sequence[Any]) -> bool:
    """Rows that repeat a step right away, as the micro-batches of one step do, count as one."""
    return sum(1 for _ in groupby(places)) == len(set(places))


def in_step_order(store: RowStore, rows: Sequence[int], loss: str | None) -> tuple[Sequence[int], bool]:
    """Returns the rows, sorted where that is safe, and whether any metric's own rows were out of order."""
    curve = MainRows(store, rows, loss)
    if not curve.places:
        return rows, False
    places, last = [], min(curve.places)
    by_shape: dict[Any, list[Any]] = {}
    for row in rows:
        # A row that lacks its step stays after the row before it.
        if (place := curve.place(row)) is not None:
            by_shape.setdefault(store.shape(row), []).append(last := place)
        places.append(last)
    if all(earlier <= later for earlier, later in pairwise(places)):
        return rows, False
    backwards = sum(later < earlier for earlier, later in pairwise(curve.places))
    if backwards:
        can_sort = has_each_place_once(curve.places) or 4 * backwards > len(curve.places)
    else:
        # An evaluation that counts its own batches must stay where it is.
        can_sort = all(map(has_each_place_once, by_shape.values()))
    if not can_sort:
        return rows, False
    ordered = [rows[index] for index in sorted(range(len(places)), key=places.__getitem__)]
    return ordered, backwards > 0 or any(each != sorted(each) for each in by_shape.values())
