"""The user's own bounds, such as `eval/score >= 0.69` or `max(grad_norm[10:]) < 50`."""

import re
from array import array
from dataclasses import dataclass
from functools import partial
from math import inf, isnan, nan
from operator import eq, ge, gt, le, lt, ne
from statistics import median
from typing import Annotated

from pydantic import AfterValidator, Field

from farm.checks.base import Check, Settings
from farm.model.context import Ending
from farm.model.verdict import Finding
from farm.series.stream import Listener, Series
from farm.util.errors import did_you_mean
from farm.util.text import show_names, show_number

_OPERATORS = {"<": lt, "<=": le, "==": eq, "!=": ne, ">=": ge, ">": gt}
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
    expressions: list[Annotated[str, AfterValidator(lambda text: parse_bound(text).text)]] = Field(min_length=1)


class _Aggregate:
    """The running value of one assertion's function."""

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
    def cannot_pass(self) -> bool:
        """True if no later value could make the assertion hold."""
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

    @classmethod
    def signature(cls, finding: Finding) -> object:
        return finding.expected, finding.code == "assertion-failed"

    @classmethod
    def limits_of(cls, finding: Finding) -> list[float]:
        return [parse_bound(str(finding.expected)).limit]

    def start(self) -> None:
        self._aggregates = [_Aggregate(parse_bound(text)) for text in self.settings.expressions]

    def follow(self, series: Series) -> Listener | None:
        aggregates = []
        for index, aggregate in enumerate(self._aggregates):
            if aggregate.bound.metric == series.name and not aggregate.decided:
                self._aggregates[index] = _Aggregate(aggregate.bound)
                aggregates.append(self._aggregates[index])

        def add(step: int, value: float) -> None:
            for aggregate in aggregates:
                if step < aggregate.bound.first_step:
                    continue
                if aggregate.decided:
                    self._follow_waived(aggregate, step, value)
                    continue
                if step <= aggregate.bound.last_step:
                    aggregate.add(step, value)
                if step > aggregate.bound.last_step or aggregate.cannot_pass:
                    self._decide(aggregate)

        return add if aggregates else None

    def _follow_waived(self, aggregate: _Aggregate, step: int, value: float) -> None:
        """A waiver covers a maximum or a minimum only so far, so each new one is reported."""
        if not self.failed and step <= aggregate.bound.last_step and aggregate.bound.function in ("min", "max"):
            before = aggregate.value
            aggregate.add(step, value)
            if aggregate.value != before and not aggregate.holds:
                self._decide(aggregate)

    def _decide(self, aggregate: _Aggregate, when: str = "") -> None:
        bound, aggregate.decided = aggregate.bound, True
        self.judged += 1
        names = self.stream.series
        fail = partial(self.fail, series=bound.metric, expected=bound.text)
        if bound.metric not in names:
            near = [name for name in names if bound.metric.lower() in name.lower()]
            advice = did_you_mean(bound.metric, names) or f"; it gave {show_names(near or names, 12) or 'no metrics'}"
            fail(f"`{bound.text}` failed: the stage never gave {bound.metric!r}{when}{advice}", code="series-missing")
        elif not aggregate.count:
            fail(f"`{bound.text}` failed: {bound.metric} has no value in those steps{when}", code="no-values")
        elif not aggregate.holds:
            where = "up to" if bound.function in ("mean", "median") else "at"
            actual = (
                f"the {bound.function} {bound.metric} is {aggregate.value:.10g} {where} step {aggregate.step}{when}"
            )
            message = f"`{bound.text}` failed: {actual}; expected {bound.comparison} {bound.limit:.10g}"
            fail(message, code="assertion-failed", step=aggregate.step, observed=aggregate.value)

    def finish(self, ending: Ending) -> None:
        if ending.how == "cancelled":
            return
        for aggregate in self._aggregates:
            if not aggregate.decided:
                self._decide(aggregate, "" if ending.complete else ", as far as the stage got")
        held = [aggregate for aggregate in self._aggregates if aggregate.count and aggregate.holds]
        self.note = "; ".join(map(self._describe, held))

    def _describe(self, aggregate: _Aggregate) -> str:
        reached = self.stream.clock.step or 0
        short = f", but the stage ended at step {reached}" if reached < aggregate.bound.last_step < inf else ""
        return f"`{aggregate.bound.text}` holds, with {show_number(aggregate.value)}{short}"
