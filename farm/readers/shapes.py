"""Finds where a log line holds names and numbers.

Lines that differ only in their digits have one shape, so this work is done once for all of them.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from farm.readers.loads import MENTIONS_KEYS
from farm.readers.records import held_out_name
from farm.series.names import HELD_OUT, Kind, classify, step_place

DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_ESCAPE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_RANK = re.compile(
    rb"^(?:\S+Z +)?(?:\[(?:default)?(\d+)\]:|\[\d+,(\d+)\]<\w+>:| *(\d+): )|(?i:[\[(]rank[ :=_]*(\d+)(?:/\d+)?[\])])"
)
_BAR = re.compile(rb"(?:%\|[^|]{0,800}\| *(\d+)/(\d+)|(?<![\w.])(\d+)it) \[[\d:]+(?:<[\d:?]+)?, *[^,\]]*([^\]]*)\]")
_NUMBER = (
    rb"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d])(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan(?:\.0)?|inf(?:inity|\.0)?)"
)
_QUALIFIERS = (
    rb"train|training|val|valid|validation|eval|test|total|lm|grad|gradient|learning|loss|avg|average|mean|global|"
    rb"best|max|min|running|policy|value|aux|current|final|clip"
)
_PAIR = re.compile(
    rb"""
    (?:
        (?P<quote>['"])(?P<quoted>[a-z_][^'"\n]{0,120})(?P=quote)\ *[:=]
      | (?<=\|)\ *(?P<cell>[a-z][\w/.-]{0,60}(?:\ [\w/.()-]{1,30}){1,6}?)\ *[:=]
      | (?<![\w/.@-])(?P<word>(?:(?:%s)\ ){0,2}[a-z_][\w/.@-]{0,120})\ *[:=]
      | (?<![\w/.@-])(?P<spaced>(?:(?:%s)\ ){0,2}(?:\w{1,30}[_/])?
            (?:loss|lr|rate|norm|step|iter|iteration|epoch|batch|acc|accuracy|ppl|time|mfu|reward|scale))\ (?!\ *[:=])
    )
    [\ \t]*(?:(?:tensor|array|(?:np|numpy)\.\w+)\(\[?|\[)?['"]?\ *
    (?P<value>%s|true|false)
    (?:
        (?P<size>(?-i:[KMB]))(?:\((?P<exact>\d+)\))?
      | (?P<total>/\ *\d+)
      | [mun]?s|[kmgt]i?b|x|it/s|sec
    )?
    (?![\w]|[-:.]\d)
    """
    % (_QUALIFIERS, _QUALIFIERS, _NUMBER),
    re.IGNORECASE | re.VERBOSE,
)
_MAY_HOLD_A_PAIR = re.compile(rb"[:= ][ '\"\[]*[-+.]?(?:0|[nN][aA][nN]|[iI][nN][fF]|[tT]rue|[fF]alse|TRUE|FALSE)|\(")
_SOURCE_FILE = re.compile(r"\.(py|cc|cpp|cu|h|c|go|rs|sh|com|org|net|io)$|^localhost$")
_HELD_OUT = "|".join(sorted(HELD_OUT - {"dev", "test"})).encode()
_EVALUATES = re.compile(
    rb"(?:(?<![\w/.-])(?:%s|sanity checking)|\[test\]|^ *test|\btest(?= set| step| epoch| results))(?![\w/.-])(?! *- )"
    rb"(?:\W+[a-z]+){0,3}\W*$" % _HELD_OUT,
    re.IGNORECASE,
)
_SPLIT = re.compile(rb"\b(?:split|phase|mode|stage)['\"]? *[:=] *['\"]?(?:%s|test)\b" % _HELD_OUT, re.IGNORECASE)
_HELD_OUT_WORD = re.compile(rb"\b(?:%s|test)\b" % _HELD_OUT, re.IGNORECASE)
# `Resumed from step 30, loss 1.4` tells of a step, and is not one.
_ANNOUNCES = re.compile(
    rb"(?i)\b(?:load|restor|resum|sav)(?:ed|ing) "
    rb"(?:from|at|to|the|a|new|best|checkpoint|model|state|pretrained|training)\b"
    rb"|(?<![\w/.])(?:config|args|arguments|hyperparameters|scheduler|namespace)[:(]"
)
_BRACKETED_STEP = re.compile(rb"(?i)\bepoch\S{0,8} *\[\d+\] *\[ *(\d+)/\d+\]")
_OVERFLOW = re.compile(rb"(?i)overflow.{0,80}skipping (?:step|update)")
_SIZES = {b"K": 1e3, b"M": 1e6, b"B": 1e9}
_FLAGS = {b"true": 1.0, b"false": 0.0}

Convert = Callable[[bytes], float]


@dataclass(slots=True)
class Shape:
    names: tuple[str, ...] = ()
    fields: tuple[tuple[str, slice, Convert], ...] = ()
    step: slice | None = None
    global_step: bool = False
    rounded_to: int = 0
    """The unit of a step such as `2K`."""
    rank: slice | None = None
    kinds: frozenset[Kind] = frozenset()
    plain: bool = False
    """A step and values, and nothing else to think about."""
    keys: bool = False
    """It may tell of a state-dict load."""
    blank: bool = False
    overflow: bool = False
    bar: Bar | None = None
    numbered: list[slice] = field(default_factory=list)
    """Names with digits in them, which the shape alone does not settle."""

    def values(self, line: bytes) -> dict[str, float]:
        return {name: convert(line[span]) for name, span, convert in self.fields}


@dataclass(slots=True)
class Bar:
    position: slice
    total: slice | None
    described: bool
    nested: bool
    evaluates: bool
    end: int
    """Where it ends; other output may be glued on."""


def without_escapes(line: bytes) -> bytes:
    """Spaces stand for colour codes, so that positions hold."""
    return _ESCAPE.sub(lambda code: b" " * len(code[0]), line) if b"\x1b" in line else line


def is_whole_bar(line: bytes) -> bool:
    bar = _BAR.search(line)
    return bar is not None and not without_escapes(line[bar.end() :]).strip()


def read_number(text: bytes) -> float:
    if text.lower() in _FLAGS:
        return _FLAGS[text.lower()]
    if text[-1:] in _SIZES:
        return read_number(text[:-1]) * _SIZES[text[-1:]]
    return float(text.replace(b",", b"").removesuffix(b".0") or b"0")


def find_shape(line: bytes, step_name: str | None) -> Shape | None:
    """None for a line that says nothing."""
    text = without_escapes(line)
    if not text.strip():
        return Shape(blank=True) if line.startswith(b"    ") else None
    shape = Shape(keys=bool(MENTIONS_KEYS.search(text.lower())), overflow=bool(_OVERFLOW.search(text)))
    if rank := _RANK.search(text, 0, 200):
        shape.rank = slice(*rank.span(rank.lastindex or 0))
        text = text[: rank.start()] + b" " * len(rank[0]) + text[rank.end() :]
    evaluates = False
    if b"]" in text and (bar := _BAR.search(text)):
        description = re.sub(rb"[\d ]+$", b"", text[: bar.start()]).strip()
        evaluates = bool(_EVALUATES.search(re.sub(rb"\d", b"", description[-200:])))
        total = slice(*bar.span(2)) if bar[2] else None
        nested = line[bar.end() :].startswith(b"\x1b[A")
        shape.bar = Bar(slice(*bar.span(1 if total else 3)), total, bool(description), nested, evaluates, bar.end())
        text = text[: bar.start()].ljust(bar.start(4)) + bar[4]
        shape.keys = False
    if _MAY_HOLD_A_PAIR.search(text.translate(DIGITS_TO_ZERO)):
        _find_pairs(shape, text, step_name, evaluates)
    return shape if shape.names or shape.keys or shape.bar or shape.overflow else None


def _find_pairs(shape: Shape, text: bytes, step_name: str | None, evaluates: bool) -> None:
    pairs: dict[str, re.Match[bytes]] = {}
    for match in _PAIR.finditer(text):
        group = next(group for group in ("quoted", "cell", "word", "spaced") if match[group])
        name = match[group].decode(errors="replace")
        if not _SOURCE_FILE.search(name) and not re.search(r"\d\dT\d\d$", name):
            if name in pairs and _HELD_OUT_WORD.search(text, pairs[name].end(), match.start()):
                name = f"eval/{name}"
            pairs.setdefault(name, match)
            if re.search(r"\d", name):
                shape.numbered.append(slice(*match.span(group)))
    if not pairs:
        return
    lead_in = text[: next(iter(pairs.values())).start()][-200:]
    if _ANNOUNCES.search(lead_in):
        return
    evaluates = evaluates or bool(_EVALUATES.search(lead_in) or _SPLIT.search(text))
    if (step := _step_among(pairs, step_name)) is not None:
        match = pairs.pop(step)
        evaluates = evaluates or not HELD_OUT.isdisjoint(step.lower().split())
        shape.step, shape.global_step = _value_span(match), "global" in step.lower()
        shape.rounded_to = int(_SIZES[match["size"]]) if match["size"] and not match["exact"] else 0
    elif step_name is None and (bracketed := _BRACKETED_STEP.search(text)):
        shape.step = slice(*bracketed.span(1))
    for name in [name for name in pairs if name.lower() in ("rank", "global_rank", "pid", "local_rank")]:
        match = pairs.pop(name)
        if shape.rank is None and name.lower() in ("rank", "global_rank") and match["value"].isdigit():
            shape.rank = slice(*match.span("value"))
    shape.names = tuple(held_out_name(name) if evaluates else name for name in pairs)
    spans = [_value_span(match) for match in pairs.values()]
    converters = [float if _is_plain(text[span]) else read_number for span in spans]
    shape.fields = tuple(zip(shape.names, spans, converters, strict=True))
    shape.kinds = frozenset(classify(name)[0] for name in shape.names)
    special = shape.keys or shape.bar or shape.overflow or shape.kinds & {Kind.SYNC, Kind.EPOCH}
    exact_step = shape.step is not None and text[shape.step].isdigit() and len(text[shape.step]) < 16
    shape.plain = exact_step and Kind.LOSS in shape.kinds and not special


def _step_among(pairs: dict[str, re.Match[bytes]], step_name: str | None) -> str | None:
    places = {}
    for name, match in pairs.items():
        if not re.fullmatch(rb"\d[\d,]*(\.0*)?", match["value"]) and not (
            match["size"] and match["value"][:1].isdigit()
        ):
            continue
        if name == step_name:
            return name
        place = step_place(" ".join(word for word in name.split() if word.lower() not in HELD_OUT))
        if name.lower() in ("batch", "steps") and match["total"]:
            place = 100
        if place is not None and step_name is None:
            places[name] = place
    return min(places, key=places.__getitem__, default=None)


def _value_span(match: re.Match[bytes]) -> slice:
    if match["exact"]:
        return slice(*match.span("exact"))
    return slice(match.start("value"), match.end("size" if match["size"] else "value"))


def _is_plain(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
