"""Names the characters that word processors, chats and web pages put in place of those that YAML and bash need."""

import re
import unicodedata

_INVISIBLE = "\xa0\xad\u2000-\u200f\u202a-\u202f\u205f\u2060\u3000\ufeff"
_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_DASHES = "\u2010-\u2014\u2212"
_FULL_WIDTH = {"\uff0c": ",", "\uff1a": ":"}
_ANY = re.compile(f"[{_INVISIBLE}{_QUOTES}{_DASHES}{''.join(_FULL_WIDTH)}\ufffd]")
# These break a file's structure, and YAML may notice that only some lines later.
_STRUCTURAL = re.compile(
    f"^[ -]*[{_INVISIBLE}{_DASHES}\ufffd]|:[{_INVISIBLE}\ufffd]|^[ -]*\\w+[{_INVISIBLE}\uff1a]|: [{_QUOTES}]"
)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|\"[^\"]*\"|(?:^|\s)#.*")
_IN_A_COMMAND = re.compile(f"[{_INVISIBLE}]|(?<!\\w)[{_QUOTES}]|(?<!\\S)-?[{_DASHES}]{{1,2}}(?=\\w)")
# Emoji and some scripts have zero-width joiners of their own.
_AFTER_ASCII = re.compile(f"(?<=[ -~])[{_INVISIBLE}]")
_AROUND_A_VALUE = re.compile(f"^[{_QUOTES}]|^[{_DASHES}](?=\\d)")
INVISIBLE = "".join(filter(re.compile(f"[{_INVISIBLE}]").match, map(chr, [*range(0xA0, 0x2061), 0x3000, 0xFEFF])))


def _describe(character: str) -> str:
    if character == "\ufffd":
        return "a byte that is not UTF-8; save the file as UTF-8"
    name = "byte order mark" if character == "\ufeff" else unicodedata.name(character).lower()
    if character in _QUOTES:
        name, advice = "curly quote", "type straight quotes instead"
    elif character in INVISIBLE:
        advice = "type a plain space instead" if character.isspace() else "delete it"
    else:
        advice = f"type a plain `{_FULL_WIDTH.get(character, '-')}` instead"
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name} (U+{ord(character):04X}); {advice}"


def error_hint(lines: list[str], number: int) -> str:
    """Returns words to add to an error on this line, if such a character may be its cause."""
    found = _ANY.search(_COMMENT.sub("", "".join(lines[number - 1 : number])))
    for index, line in enumerate(() if found else lines, 1):
        if not line.isascii() and (structural := _STRUCTURAL.search(_COMMENT.sub("", line))):
            found, number = _ANY.search(line, structural.start()), index
            break
    return f"; line {number}, column {found.start() + 1} has {_describe(found[0])}" if found else ""


def value_warning(text: str, is_command: bool, is_quoted: bool) -> str:
    """Returns a warning for a valid value that probably does not mean what it seems to."""
    if text.isascii():
        return ""
    found = None if is_quoted else _AROUND_A_VALUE.search(text)
    if is_command:
        found = found or _IN_A_COMMAND.search(_QUOTED_OR_COMMENT.sub(" ", text))
    elif not is_quoted:
        found = found or _AFTER_ASCII.search(text)
    return f"it has {_describe(found[0].lstrip('-')[0])}, unless that is meant" if found else ""
