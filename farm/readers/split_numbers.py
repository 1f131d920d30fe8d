"""Notices numbers that unquoted decimal commas have cut in two, in rows that still fit under their header."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from farm.readers.record_reader import may_name_run
from farm.series.names import Kind, classify
from farm.util.errors import InputError

ADVICE = "with decimal commas, quote the numbers or separate them with semicolons"
_FRACTIONAL = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)
_WHOLE_PART, _DECIMALS = re.compile(r"[-+]?\d+"), re.compile(r"(\d{1,20})(?:[eE][-+]?\d+)?")


@dataclass
class _Suspect:
    """A column that has held only whole numbers so far, and the one after it."""

    next_name: str
    example: str = ""
    previous: int = 0
    distinct: set[int] = field(default_factory=set)
    has_fallen: bool = False
    has_leading_zero: bool = False


class SplitNumbers:
    """Under `step,loss,lr`, the row `1,2,7315` has a loss of 2.7315 if its writer left the last column out."""

    def __init__(self, names: list[str], step_column: str | None, value_column: str | None) -> None:
        self._suspects = {
            name: _Suspect(after)
            for name, after in pairwise(names)
            if name == value_column or classify(name)[0] in _FRACTIONAL
            if after not in (step_column, "rank") and classify(after)[0] is not Kind.EPOCH and not may_name_run(after)
        }

    def read(self, row: dict[str, str], line: int) -> None:
        for name, suspect in list(self._suspects.items()):
            cell, after = row.get(name, ""), row.get(suspect.next_name, "")
            if "." in cell or "," in cell or "." in after:
                del self._suspects[name]
            elif _WHOLE_PART.fullmatch(cell) and (decimals := _DECIMALS.fullmatch(after)):
                suspect.example = suspect.example or f"line {line} has {cell},{after}"
                suspect.has_leading_zero |= len(decimals[1]) > 1 and after.startswith("0")
                suspect.has_fallen |= int(decimals[1]) < suspect.previous
                suspect.previous = int(decimals[1])
                if len(suspect.distinct) < 3:
                    suspect.distinct.add(suspect.previous)

    def close(self) -> None:
        for name, suspect in self._suspects.items():
            # A real count, as of tokens, stays the same or grows. A learning rate may well be a whole number.
            varies = suspect.has_fallen and len(suspect.distinct) == 3 and classify(name)[0] is not Kind.LR
            if suspect.has_leading_zero or varies:
                where = f"{suspect.example} under {name!r} and {suspect.next_name!r}"
                raise InputError(f"{where}, which looks like one number, since no {name} has a fraction; {ADVICE}")
