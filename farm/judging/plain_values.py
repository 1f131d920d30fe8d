"""Turns whatever a check put in a finding into values that strict JSON can hold."""

from collections.abc import Set
from math import isfinite
from typing import Any

from farm.model.verdict import Finding, Value
from farm.util.text import show_number

_MAX_ITEMS, _MAX_CHARACTERS = 20, 500


def make_plain(finding: Finding) -> None:
    finding.observed, finding.expected = _value(finding.observed), _value(finding.expected)
    finding.code, finding.message, finding.detail = map(_text, (finding.code, finding.message, finding.detail))
    finding.series = None if finding.series is None else _text(finding.series)
    step = _scalar(finding.step)
    finding.step = int(step) if isinstance(step, int | float) else None


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _from_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _scalar(value: Any) -> int | float | str | None:
    value = _from_array(value)
    if isinstance(value, float):
        return value if isfinite(value) else show_number(value)
    if isinstance(value, int):
        return int(value)
    return None if value is None else _text(value)[:_MAX_CHARACTERS]


def _value(value: Any) -> Value:
    value = _from_array(value)
    if not isinstance(value, list | tuple | Set):
        return _scalar(value)
    items = sorted(value, key=str) if isinstance(value, Set) else value
    rest = [f"and {len(items) - _MAX_ITEMS} more"] if len(items) > _MAX_ITEMS else []
    return [*map(_scalar, items[:_MAX_ITEMS]), *rest]
