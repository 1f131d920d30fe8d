"""Notices lines that look like a metric's but give no value, so that none is dropped in silence."""

import re

from farm.events import Blank, Event, Notice
from farm.series.names import Kind, classify, direction, is_whole_loss
from farm.util.excerpts import printable
from farm.util.text import decode_text

_WORD = re.compile(rb"loss|norm|reward|acc")
_NAME = rb"(?i)(?<![\w/.-])(\d{0,3}[a-z_][\w/]{0,60}(?:[(\[][\w ]{1,20}[)\]](?= ?[:=]))?)"
_BEFORE_A_NUMBER = re.compile(
    _NAME
    + rb"(?=(?: is| was| of)?\\?['\"]?(?:[ :=\x80-\xff]|->)[ :=>~'\"\x80-\xff-]{0,12}[\[(]?[+.]?(?:\d|nan\b|inf\b))"
)
# A word after the name makes a sentence of the line, unless it stands where a value would.
_BEFORE_ANYTHING = re.compile(
    _NAME + rb"(?=['\"]? ?[:=](?! ?\{)|$| {1,20}(?:$|[^a-z \0]|none\b|n/a\b|null\b|\S{1,30} {1,20}\|))"
)
_BLANK = re.compile(_NAME + rb"['\"]?(?: ?[:=] ?| )(?:none|null|n/a)\b")
_MAX_QUOTED = 120
_MAX_BLANKS = 64


def unread_name(rest: bytes, lacks_loss: bool) -> str:
    """Returns a result's name from `rest`, which is what the grammar left of a line.

    `lacks_loss` is true for a line with a step and no loss. There the loss need not be followed by a number.
    """
    if not _WORD.search(rest.lower()):
        return ""
    for name in map(decode_text, filter(lambda each: _WORD.search(each.lower()), _BEFORE_A_NUMBER.findall(rest))):
        kind = classify(name)[0]
        if kind in (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.REWARD):
            return name
        if kind is Kind.EVAL and direction(name) != "both":
            return name
    return next(filter(is_whole_loss, map(decode_text, _BEFORE_ANYTHING.findall(rest) if lacks_loss else ())), "")


def blank_names(rest: bytes) -> list[str]:
    """Returns the measures of quality that have a word such as `None` in place of their value."""
    return [name for name in map(decode_text, _BLANK.findall(rest)) if direction(name) != "both"]


class UnreadLines:
    """Quotes the first such line at once, and counts the others."""

    def __init__(self) -> None:
        self._count = self._last = 0
        self._blanks: set[str] = set()

    def note_blanks(self, names: list[str]) -> list[Event]:
        new = sorted(set(names) - self._blanks) if len(self._blanks) < _MAX_BLANKS else []
        self._blanks.update(new)
        return [Blank(name=name) for name in new]

    def note(self, what: str, line: str, number: int) -> list[Event]:
        self._count += number != self._last
        is_first, self._last = not self._last, number
        if not is_first:
            return []
        quoted = printable(" ".join(line.split()))
        quoted = quoted if len(quoted) <= _MAX_QUOTED else quoted[:_MAX_QUOTED] + "..."
        return [Notice(message=f"{what} on line {number} was not read: {quoted}", line=number)]

    def close(self) -> list[Event]:
        message = f"in all, {self._count:,} lines look like a metric's and were not fully read, up to line {self._last}"
        return [Notice(message=message)] if self._count > 1 else []
