"""The user's own bounds, such as `eval/score >= 0.69` or `max(grad_norm[10:]) < 50`."""

from __future__ import annotations

import operator
import re
from array import array
from dataclasses import dataclass
from math import inf, isnan, nan
from statistics import median
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from farm.checks.base import Check, Settings, as_list
from farm.model.context import Ending
from farm.series.stream import Listener, Series
from farm.util.errors import did_you_mean
from farm.util.text import show_names, show_number

_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_FUNCTIONS = ("min", "max", "mean", "median", "first", "last")
_COMPARISON = re.compile(r"(.*[^<>=!])(<=|>=|==|!=|<|>)([^<>=!]+)", re.DOTALL)
_RANGE = re.compile(r"(.+?) *(?:\[ *(\d*) *(?::|\.\.) *(\d*) *\]|, *(\d*) *(?::|\.\.) *(\d*))")
_MEDIAN_VALUES = 200_000


@dataclass(frozen=True)
class Bound:
    text: str
    function: str
    metric: str
    first_step: int
    last_step: float
    comparison: str
    limit: float


def parse_bound(text: str) -> Bound:
    parts = _COMPARISON.fullmatch(text.strip())
    if parts is None:
        raise ValueError(f"{text!r} is not of the form `METRIC >= NUMBER`, with one of {' '.join(_OPERATORS)}")
    try:
        limit = float(parts[3])
    except ValueError:
        limit = nan
    if isnan(limit):
        raise ValueError(f"{text!r}: {parts[3].strip()!r} is not a number")
    function, (metric, steps) = "last", _split_range(parts[1].strip())
    if call := re.fullmatch(r"(\w+)\((.+)\)", metric):
        if call[1] not in _FUNCTIONS:
            raise ValueError(f"{text!r}: no function {call[1]!r}; use {', '.join(_FUNCTIONS)}, or quote the name")
        function, (metric, inner) = call[1], _split_range(call[2].strip())
        steps = inner or steps
    if re.fullmatch(r"(['\"`]).+\1", metric):
        metric = metric[1:-1]
    elif not metric or re.search("[<>=]", metric):
        raise ValueError(f"{text!r} must hold exactly one comparison")
    first, last = steps or (0, inf)
    if first > last:
        raise ValueError(f"{text!r}: its range of steps is empty")
    return Bound(text, function, metric, first, last, parts[2], limit)


def _split_range(text: str) -> tuple[str, tuple[int, float] | None]:
    parts = _RANGE.fullmatch(text)
    if parts is None:
        return text, None
    last = parts[3] or parts[5]
    return parts[1], (int(parts[2] or parts[4] or 0), int(last) if last else inf)


class AssertSettings(Settings):
    expressions: Annotated[
        list[Annotated[str, AfterValidator(lambda text: parse_bound(text).text)]], Field(min_length=1)
    ]

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, written: Any) -> Any:
        return written if isinstance(written, dict) else {"expressions": as_list(written)}


class _Tally:
    def __init__(self, bound: Bound) -> None:
        self.bound, self.count, self.step, self.decided = bound, 0, 0, False
        self._value = 0.0
        self._kept, self._stride = array("d"), 1

    def add(self, step: int, value: float) -> None:
        function = self.bound.function
        self.count += 1
        if isnan(self._value) and function != "last":
            return
        if function == "median" and not isnan(value):
            if self.count % self._stride == 0:
                self._kept.append(value)
            if len(self._kept) > _MEDIAN_VALUES:
                self._kept, self._stride = self._kept[::2], self._stride * 2
            self.step = step
        elif function == "mean":
            self._value, self.step = self._value + value, step
        elif self.count == 1 or (function != "first" and self._replaces(step, value)):
            self._value, self.step = value, step

    def _replaces(self, step: int, value: float) -> bool:
        if self.bound.function == "last":
            return step >= self.step
        return isnan(value) or (value < self._value if self.bound.function == "min" else value > self._value)

    @property
    def value(self) -> float:
        if self.bound.function == "median" and not isnan(self._value):
            return median(self._kept)
        return self._value / self.count if self.bound.function == "mean" else self._value

    @property
    def holds(self) -> bool:
        return not isnan(self.value) and _OPERATORS[self.bound.comparison](self.value, self.bound.limit)

    @property
    def is_lost(self) -> bool:
        """No later value could make it hold."""
        function, comparison = self.bound.function, self.bound.comparison
        if function == "first" or (function, comparison[0]) in (("max", "<"), ("min", ">")):
            return not self.holds
        if comparison == "==" and function in ("min", "max"):
            return self._value < self.bound.limit if function == "min" else self._value > self.bound.limit
        return function != "last" and isnan(self._value)


class Assert(Check[AssertSettings]):
    name = "assert"
    settings_model = AssertSettings
    list_setting = "expressions"
    needs = ("whole-run", "steps", "script_metrics")
    keeps_going = True
    order = 70

    def start(self) -> None:
        self._tallies = [_Tally(parse_bound(text)) for text in self.settings.expressions]

    def follow(self, series: Series) -> Listener | None:
        mine = []
        for index, tally in enumerate(self._tallies):
            if tally.bound.metric == series.name and not tally.decided:
                self._tallies[index] = _Tally(tally.bound)
                mine.append(self._tallies[index])

        def add(step: int, value: float) -> None:
            for tally in mine:
                if tally.decided or step < tally.bound.first_step:
                    continue
                if step <= tally.bound.last_step:
                    tally.add(step, value)
                if step > tally.bound.last_step or tally.is_lost:
                    self._decide(tally)

        return add if mine else None

    def _decide(self, tally: _Tally, when: str = "") -> None:
        bound, tally.decided = tally.bound, True
        self.judged += 1
        names = self.stream.series
        if bound.metric not in names:
            near = [name for name in names if bound.metric.lower() in name.lower()]
            advice = did_you_mean(bound.metric, names) or f"; it gave {show_names(near or names, 12) or 'no metrics'}"
            self.fail(f"`{bound.text}` failed: the stage never gave {bound.metric!r}{when}{advice}")
        elif not tally.count:
            self.fail(f"`{bound.text}` failed: {bound.metric} has no value in those steps{when}", series=bound.metric)
        elif not tally.holds:
            where = "up to" if bound.function in ("mean", "median") else "at"
            self.fail(
                f"`{bound.text}` failed: the {bound.function} {bound.metric} is {tally.value:.10g} {where} step "
                f"{tally.step}{when}; expected {bound.comparison} {bound.limit:.10g}",
                step=tally.step,
                series=bound.metric,
            )

    def finish(self, ending: Ending) -> None:
        if ending.how == "cancelled":
            return
        for tally in self._tallies:
            if not tally.decided:
                self._decide(tally, "" if ending.complete else ", as far as the stage got")
        held = [tally for tally in self._tallies if tally.count and tally.holds]
        self.note = "; ".join(map(self._describe, held))

    def _describe(self, tally: _Tally) -> str:
        reached = self.stream.clock.step or 0
        short = f", but the stage ended at step {reached}" if reached < tally.bound.last_step < inf else ""
        return f"`{tally.bound.text}` holds, with {show_number(tally.value)}{short}"
