"""Turns a line that a terminal, a locale or an editor has dressed up into the plain text that it shows."""

import re

from farm.util.text import strip_terminal_codes

CURSOR_UP = "\v"
"""Stands for the code that follows a nested progress bar, which nothing else tells from the main one."""

_MOVE = re.compile(r"\x1b(?:\[[\d;]*[AC-Hfu]|8)")
_MOVE_RIGHT = re.compile(r"\x1b\[(?:\d*C|(?:[2-9]|\d\d+)G)")
_BREAK = re.compile("[\r\x08\f\x85\u2028\u2029]")
_SPACES = "\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_INVISIBLE = "\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u2060\u2066\u2067\u2068\u2069\ufeff"
_PLAIN = {
    **dict.fromkeys(_SPACES, " "),
    **dict.fromkeys(_INVISIBLE, ""),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63", "-"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    # East Asian input methods type these full-width forms of ASCII.
    **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},
    "\u221e": "inf",
}
_DRESSED = re.compile(f"[{''.join(_PLAIN)}\ufffd]")
_THIN_SEPARATOR = re.compile(r"[\u2009\u202f](?<=\d.)(?=\d{3}(?!\d))")
_NO_BREAK_SEPARATOR = re.compile(r"[\xa0\ufffd](?<=\d.)(?=\d{3}(?!\d))")
# A no-break space in a Windows code page is not UTF-8. Where a minus sign could stand, it is not taken for a space.
_LOST_SPACE = re.compile(r"\ufffd(?<=[A-Za-z|].)")


def plain_lines(line: str) -> list[str]:
    """Returns each drawing of the line, without terminal codes, and with ASCII spaces, signs and quotes."""
    line = strip_terminal_codes(_MOVE.sub(_moved, line))
    if not line.isascii() and _DRESSED.search(line):
        line = _undressed(line)
    return [line] if line.isprintable() else _BREAK.split(line)


def _moved(code: re.Match[str]) -> str:
    """A move to the right shows as a space. Most others begin a new drawing, as a carriage return does."""
    return CURSOR_UP if code[0] == "\x1b[A" else " " if _MOVE_RIGHT.match(code[0]) else "\r"


def _undressed(text: str) -> str:
    text = _THIN_SEPARATOR.sub("", text)
    if " " in text:
        # A line that was copied from a web page has no other kind of space, so there they separate numbers.
        text = _NO_BREAK_SEPARATOR.sub("", text)
    return _DRESSED.sub(lambda found: _PLAIN.get(found[0], found[0]), _LOST_SPACE.sub(" ", text))
