"""Replaces secrets with `***`, in text and in streams of bytes."""

import json
import re
from bisect import bisect
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any, AnyStr
from urllib.parse import quote, quote_plus

MASK = "***"
MIN_LENGTH = 6
"""A shorter secret would be masked in ordinary words and numbers too."""
# These fields hold the farm's own words, which programs read.
_FIXED_WORDS = ("source", "status", "kind", "check", "code", "part")
# A highlighter may colour a part of a secret. The last code of a chunk may be incomplete.
_COLOUR = r"\x1b(?:\[[0-9;]*[mK]|(?:\[[0-9;]*)?\Z)"
_COLOUR_IN_TEXT, _COLOUR_IN_BYTES = re.compile(_COLOUR), re.compile(_COLOUR.encode())
_CUT = "..."


def shorten(text: str, length: int) -> str:
    """Cuts text and marks the cut, by which `Masker.text` knows the start of a secret that has lost its end."""
    return text if len(text) <= length else text[:length] + _CUT


def _forms(secret: str) -> set[bytes]:
    """The secret as programs print it: as it is, line by line, and quoted for Python, JSON, a shell or a URL."""
    # With a leading line break, the end of every line would be held back as the start of the secret.
    bare = secret.strip() if len(secret.strip()) >= MIN_LENGTH else secret
    forms = {bare, repr(secret)[1:-1], bare.replace("'", r"'\''"), bare.replace("'", "'\"'\"'")}
    forms |= {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    forms |= {each(_encoded(secret), safe=safe) for each in (quote, quote_plus) for safe in ("", "/")}
    forms |= {line.strip() for line in secret.splitlines()}
    forms = {_without_colours(form) for form in forms}
    return {_encoded(form) for form in forms if len(form) >= MIN_LENGTH} if len(secret) >= MIN_LENGTH else set()


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Masker:
    """Each stream needs its own, because it holds back the last bytes if they could be the start of a secret."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets: frozenset[str] = frozenset()
        self._forms: list[bytes] = []
        self._texts: list[str] = []
        self._held = b""
        self._covered = 0
        """How many of the held bytes belong to a secret whose mask has already been given out."""
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        if (joined := self.secrets.union(secrets)) != self.secrets:
            self.secrets, self._forms = joined, list({form for secret in joined for form in _forms(secret)})
            self._texts = [form.decode(errors="surrogateescape") for form in self._forms]

    @property
    def holds_back(self) -> bool:
        return bool(self._held)

    def stream(self, data: bytes, last: bool = False) -> bytes:
        data = self._held + data
        plain = _without_colours(data)
        held = len(plain) if last else min((_unfinished(plain, form) for form in self._forms), default=len(plain))
        end = _with_colours(data, [(held, held + 1)])[0][0] if held < len(plain) else len(data)
        parts, done = [], self._covered
        for start, stop in _with_colours(data, _spans(plain, self._forms)):
            if done <= start < end:
                parts += [data[done:start], MASK.encode()]
            done = max(done, stop) if start < end else done
        self._held, self._covered = data[end:], max(done - end, 0)
        return b"".join([*parts, data[done:end]])

    def text(self, text: str) -> str:
        plain, parts, done = _without_colours(text), [], 0
        for start, stop in _with_colours(text, sorted(_spans(plain, self._texts) + _cut_spans(plain, self._texts))):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, stop)
        return "".join([*parts, text[done:]])

    def value(self, value: Any) -> Any:
        """Masks all the text in nested data. Dataclasses are changed in place."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(name): self.value(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        if not isinstance(value, int | float | None) and is_dataclass(value):
            for field in fields(value):
                if field.name not in _FIXED_WORDS:
                    setattr(value, field.name, self.value(getattr(value, field.name)))
        return value


def _spans(data: Any, forms: list[Any]) -> list[tuple[int, int]]:
    """Where the secrets lie. Each is looked for by itself, because one may overlap or contain another."""
    return sorted(match.span() for form in forms if form in data for match in re.finditer(re.escape(form), data))


def _cut_spans(text: str, forms: list[str]) -> list[tuple[int, int]]:
    cuts = [match.start() for match in re.finditer(re.escape(_CUT) + r"(?!\.)", text)] if _CUT in text else []
    ends = [(text[max(cut - len(form), 0) : cut], cut, form) for cut in cuts for form in forms]
    return [(cut - kept, cut) for end, cut, form in ends if (kept := len(end) - _unfinished(end, form)) >= MIN_LENGTH]


def _colours(data: AnyStr) -> re.Pattern[AnyStr]:
    return _COLOUR_IN_TEXT if isinstance(data, str) else _COLOUR_IN_BYTES


def _without_colours(data: AnyStr) -> AnyStr:
    return _colours(data).sub(data[:0], data)


def _with_colours(data: AnyStr, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Moves spans of the data without its colour codes to where they lie in the data."""
    places, lengths = [], [0]
    for code in _colours(data).finditer(data) if spans else ():
        places.append(code.start() - lengths[-1])
        lengths.append(lengths[-1] + len(code[0]))
    return [(start + lengths[bisect(places, start)], stop + lengths[bisect(places, stop - 1)]) for start, stop in spans]


def _unfinished(data: AnyStr, form: AnyStr) -> int:
    """Where the data ends with the start of `form`, or else the data's length."""
    start = data.find(form[:1], max(len(data) - len(form) + 1, 0))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:1], start + 1)
    return len(data) if start < 0 else start


KNOWN = Masker()
"""Has every secret that this process has learned of. Errors, farm.log, verdicts and the terminal go through it."""
