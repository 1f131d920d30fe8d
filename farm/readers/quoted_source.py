"""Recognises the source code that Python quotes in a traceback or a warning, where `loss = 1` is no metric."""

import re

_FRAME = re.compile(r'  File "[^"]{1,1000}", line \d+(?:, in .{1,200})?$')
_WARNING = re.compile(r"(?<!\S)\S{1,1000}\.py:\d+: \w*Warning: ")
_RICH_BOX = re.compile("╭─+ Traceback ")
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")


class QuotedSource:
    def __init__(self) -> None:
        self._starts: tuple[str, ...] = ()
        """How the next line may begin if it is source, with any prefix of a rank or a time."""
        self._is_frame = False
        self._open_brackets = 0

    def holds(self, line: str) -> bool:
        """True if the line is quoted source. It must be given every line."""
        if self._starts and line.translate(_DIGITS_TO_ZERO).startswith(self._starts) and "%|" not in line:
            # From Python 3.13 on, a frame shows every line of its statement.
            self._open_brackets += sum(map(line.count, "([{")) - sum(map(line.count, ")]}"))
            if not self._starts[0].endswith("│") and not (self._is_frame and self._open_brackets > 0):
                self._starts = ()
            return True
        self._starts = ()
        if 'File "' in line and (found := _FRAME.search(line)):
            self._expect(found, "    ")
        elif "Warning: " in line and (found := _WARNING.search(line)):
            self._expect(found, "  ")
            # A logger puts its own prefix before the warning's first line only.
            self._starts += ("  ",)
        elif "╭" in line and (found := _RICH_BOX.search(line)):
            self._expect(found, "│")
        return False

    def _expect(self, heading: re.Match[str], margin: str) -> None:
        self._starts = (heading.string[: heading.start()].translate(_DIGITS_TO_ZERO) + margin,)
        self._is_frame, self._open_brackets = heading.re is _FRAME, 0
