"""Tells a decimal comma from a thousands separator, as in `loss 2,7315` and `step 2,000`."""

import re
from collections.abc import Collection, Iterable

from farm.events import Event, Notice
from farm.series.names import Kind
from farm.util.text import decode_text

_NUMBER = re.compile(rb"(?<![\w.,])(?<!\d\d:\d\d:)\d+(?:[.,]\d+)+")
_WHOLE = rb"(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)"
_DECIMAL_COMMA = re.compile(rb"[-+]?%s,\d+(?![\d/]|[.,]\d)" % _WHOLE)
_EITHER = re.compile(rb"[-+]?[1-9]\d{0,2},\d{3}(?![\deE]|[.,]\d)")
_GROUPED_BY_POINTS = re.compile(rb"[1-9]\d{0,2}(?:\.\d{3})+")
_POINT = re.compile(rb"[-+]?[\d,]*\.\d")
_HAS_COMMA = re.compile(rb"[-+]?[\d.]+,\d")


def mark_of(line: bytes, starts: Collection[int]) -> bytes:
    """Returns `,` if a number at one of these positions has a comma, `.` if one has a point, and otherwise nothing."""
    if any(_HAS_COMMA.match(line, start) for start in starts):
        return b","
    return b"." if any(_POINT.match(line, start) for start in starts) else b""


class DecimalCommas:
    """`1,239` could be either. The line's other measures decide, and then the earlier lines'."""

    def __init__(self) -> None:
        self.mark = b""
        """The decimal mark of the latest line that showed it."""

    def decide(self, line: bytes, measures: Iterable[int], kinds: Collection[Kind], number: int) -> list[Event]:
        """Updates `mark` from the numbers that begin at `measures`. Returns a notice if it had to guess."""
        doubtful, has_point = b"", False
        for start in measures:
            if either := _EITHER.match(line, start):
                doubtful = doubtful or either[0]
            elif _DECIMAL_COMMA.match(line, start):
                self.mark = b","
                return []
            else:
                has_point = has_point or bool(_POINT.match(line, start))
        if has_point:
            self.mark = b"."
        elif doubtful and not self.mark:
            # Of all measures, only a reward is often in the thousands and printed with no decimals.
            self.mark, taken = (b".", "a thousands separator") if Kind.REWARD in kinds else (b",", "a decimal comma")
            message = f"the comma of {decode_text(doubtful)} on line {number} was taken for {taken}"
            return [Notice(message=f"{message}; print numbers without commas to leave no doubt", line=number)]
        return []

    def with_points(self, line: bytes, measures: Collection[int], step: int | None) -> bytes:
        """Returns the line with its numbers as English writes them. Their positions stay the same."""

        def convert(number: re.Match[bytes]) -> bytes:
            text, start = number[0], number.start()
            if start != step and _DECIMAL_COMMA.match(line, start):
                return text.replace(b",", b"|").replace(b".", b",").replace(b"|", b".")
            is_measure = start in measures or start - 1 in measures
            return text.replace(b".", b",") if not is_measure and _GROUPED_BY_POINTS.fullmatch(text) else text

        return _NUMBER.sub(convert, line) if self.mark == b"," else line
