"""Holds all rows of a saved file in about eight bytes a value, so that they can be sorted and split into runs."""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from farm.events import Event, Notice
from farm.readers.base import SECTION, Row
from farm.readers.record_reader import is_run_column, may_name_run
from farm.util.errors import InputError

MAX_RUNS = 1000
_MAX_OTHER_LABELS = 32
_NONE = -(2**63)


class Shape(NamedTuple):
    """What many rows have in common."""

    names: tuple[str, ...]
    rank: int | None
    recounted: bool


class Labels:
    """One column's text in every row."""

    def __init__(self) -> None:
        self.ids = {"": 0}
        self._by_row = array("I", [0])

    def set(self, row: int, text: str) -> None:
        """The text holds from this row on."""
        number = self.ids.setdefault(text, len(self.ids))
        if number != self._by_row[-1]:
            self._by_row.extend(self._by_row[-1:] * (row + 1 - len(self._by_row)))
            self._by_row[row] = number

    def id_at(self, row: int) -> int:
        return self._by_row[min(row, len(self._by_row) - 1)]

    def texts(self, rows: Iterable[int]) -> Iterator[str]:
        by_id = list(self.ids)
        return (by_id[self.id_at(row)] for row in rows)


class RowStore:
    def __init__(self, name: str, events: Iterable[Event]) -> None:
        self.name = name
        self.notices: dict[str, None] = {}
        self.labels: dict[str, Labels] = {}
        self._too_varied: set[str] = set()
        self._steps, self._lines, self._starts, self._values = array("q"), array("q"), array("q"), array("d")
        self._shapes: list[Shape] = []
        self._before: dict[int, list[Event]] = {}
        """The other events of log lines, by the row that follows them."""
        shapes: dict[Shape, Shape] = {}
        for event in events:
            if isinstance(event, Row):
                self._label(event.labels)
                shape = Shape(tuple(event.values), event.rank, event.recounted)
                self._shapes.append(shapes.setdefault(shape, shape))
                self._steps.append(_NONE if event.step is None else event.step)
                self._lines.append(event.line or 0)
                self._starts.append(len(self._values))
                self._values.extend(event.values.values())
            elif isinstance(event, Notice):
                self.notices[event.message] = None
            else:
                self._before.setdefault(len(self), []).append(event)

    def _label(self, labels: dict[str, str]) -> None:
        for column, text in labels.items():
            if column not in self.labels:
                has_room = len(self.labels) < _MAX_OTHER_LABELS or column == SECTION or may_name_run(column)
                if column in self._too_varied or not has_room:
                    continue
                self.labels[column] = Labels()
            self.labels[column].set(len(self), text)
            if len(self.labels[column].ids) > MAX_RUNS + 1:
                if is_run_column(column):
                    raise self.too_many_runs()
                self._too_varied.add(column)
                del self.labels[column]

    def too_many_runs(self) -> InputError:
        return InputError(f"{self.name}: it holds more runs than the limit of {MAX_RUNS:,}")

    def __len__(self) -> int:
        return len(self._shapes)

    def shape(self, row: int) -> Shape:
        return self._shapes[row]

    def step(self, row: int) -> int | None:
        return None if self._steps[row] == _NONE else self._steps[row]

    def line(self, row: int) -> int | None:
        return self._lines[row] or None

    def value(self, row: int, name: str) -> float | None:
        names = self._shapes[row].names
        return self._values[self._starts[row] + names.index(name)] if name in names else None

    def events(self, rows: Iterable[int]) -> Iterator[Event]:
        for row in rows:
            yield from self._before.get(row, ())
            (names, rank, recounted), start = self._shapes[row], self._starts[row]
            values = dict(zip(names, self._values[start : start + len(names)], strict=True))
            yield Row(values=values, step=self.step(row), rank=rank, line=self.line(row), recounted=recounted)
        yield from self._before.get(len(self), ())
