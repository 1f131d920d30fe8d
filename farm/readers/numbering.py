"""Gives the rows of one run their final steps, and says so where rows are merged or left out of the curve."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farm.events import Event, Metrics, Notice
from farm.readers.base import Row
from farm.readers.row_order import main_name
from farm.readers.steps import StepCounter
from farm.series.names import Kind, classify


class _Point(NamedTuple):
    written: int
    step: int
    value: float


class RowNumbering:
    def __init__(self, from_step: int | None, loss: str | None = None) -> None:
        self._counter, self._loss = StepCounter(from_step), loss
        self._latest: dict[tuple[str, int | None], _Point] = {}
        self._said: set[str] = set()

    def number(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if not isinstance(event, Row):
                yield event
                continue
            metrics = Metrics(
                values=event.values,
                step=event.step,
                rank=event.rank,
                source="file",
                line=event.line,
                recounted=event.recounted,
            )
            yield from self._counter.renumber([metrics])
            if event.step is not None and metrics.step is not None and (name := main_name(event.values, self._loss)):
                yield from self._follow(name, event, _Point(event.step, metrics.step, event.values[name]))

    def _follow(self, name: str, row: Row, point: _Point) -> Iterator[Event]:
        before = self._latest.get((name, row.rank), point)
        self._latest[name, row.rank] = point
        where, advice = f" at line {row.line}" if row.line else "", "if these are several runs, add a column `run`"
        if point.step < before.step:
            what = f"go back from {before.step} to {point.step}{where}"
            yield from self._once(
                "back", f"the steps of {name} {what}; rows at earlier steps are left out of its curve"
            )
        elif point.written < before.written and "epoch" not in row.values:
            yield from self._once("epoch", f"the steps start again{where}, which was taken as a new epoch; {advice}")
        elif point.step == before.step and abs(point.value - before.value) > 0 and "same" not in self._said:
            kinds = {classify(each)[0] for each in row.values}
            # Micro-batches and the batches of an evaluation are expected to share a step.
            if Kind.SYNC not in kinds and classify(name)[0] not in (Kind.EVAL, Kind.EVAL_LOSS):
                what = f"step {point.step} has several values of {name}, which are averaged"
                yield from self._once("same", f"{what}; {advice}")

    def _once(self, kind: str, message: str) -> Iterator[Event]:
        if kind not in self._said:
            self._said.add(kind)
            yield Notice(message=message)
