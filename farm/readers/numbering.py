"""Gives the rows of one run their final steps, and says so where rows are merged or left out of the curve."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farm.events import Event, Metrics, Notice
from farm.readers.base import Row
from farm.readers.interleaving import SharedSteps
from farm.readers.row_order import main_name
from farm.readers.steps import StepCounter
from farm.series.names import Kind, classify
from farm.util.errors import InputError

_ADVICE = "if these are several runs, add a column `run`"
_MAX_LOSSES = 16


class _Point(NamedTuple):
    written: int
    step: int
    value: float


class RowNumbering:
    def __init__(self, from_step: int | None, loss: str | None = None) -> None:
        self._counter, self._loss = StepCounter(from_step), loss
        self._latest: dict[tuple[str, int | None], _Point] = {}
        self._said: set[str] = set()
        self._losses: dict[tuple[str, int | None], SharedSteps] = {}
        self._repeats_by_design = False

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
            if name := main_name(event.values, self._loss):
                self._keep_loss(name, event, metrics.step)
                if event.step is not None and metrics.step is not None:
                    yield from self._follow(name, event, _Point(event.step, metrics.step, event.values[name]))

    def expect_one_run(self, path: str) -> None:
        """Call this after the last row. A verdict must not rest on the average of a good run and a bad one."""
        for (name, _), losses in self._losses.items():
            if not self._repeats_by_design and (curves := losses.separate_curves()):
                what = f"its steps have several values of {name}, which form separate curves: {curves}"
                raise InputError(f"{path}: {what}; {_ADVICE}, or for the ranks of one run a column `rank`")

    def _keep_loss(self, name: str, row: Row, step: int | None) -> None:
        # A flag marks micro-batches. RL logs several passes over one batch, whose losses differ by design.
        self._repeats_by_design |= any(classify(each)[0] in (Kind.SYNC, Kind.REWARD) for each in row.values)
        place, key = row.values.get("epoch") if row.step is None else step, (name, row.rank)
        if place is not None and (name == self._loss or classify(name)[0] is Kind.LOSS):
            if key not in self._losses and len(self._losses) < _MAX_LOSSES:
                self._losses[key] = SharedSteps()
            if key in self._losses:
                self._losses[key].add(place, row.values[name])

    def _follow(self, name: str, row: Row, point: _Point) -> Iterator[Event]:
        before = self._latest.get((name, row.rank), point)
        self._latest[name, row.rank] = point
        where = f" at line {row.line}" if row.line else ""
        if point.step < before.step:
            what = f"go back from {before.step} to {point.step}{where}"
            yield from self._once(
                "back", f"the steps of {name} {what}; rows at earlier steps are left out of its curve"
            )
        elif point.written < before.written and "epoch" not in row.values:
            yield from self._once("epoch", f"the steps start again{where}, which was taken as a new epoch; {_ADVICE}")
        elif point.step == before.step and abs(point.value - before.value) > 0 and "same" not in self._said:
            kinds = {classify(each)[0] for each in row.values}
            # Micro-batches and the batches of an evaluation are expected to share a step.
            if Kind.SYNC not in kinds and classify(name)[0] not in (Kind.EVAL, Kind.EVAL_LOSS):
                what = f"step {point.step} has several values of {name}, which are averaged"
                yield from self._once("same", f"{what}; {_ADVICE}")

    def _once(self, kind: str, message: str) -> Iterator[Event]:
        if kind not in self._said:
            self._said.add(kind)
            yield Notice(message=message)
