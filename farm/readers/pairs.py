"""The grammar of a name and its value in a log line.

One grammar covers every trainer. To read a new kind of line, extend `PAIR` and add the line to the tests' samples.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress

from farm.readers.numerals import FLAGS, NUMBER, WHOLE_NUMBER
from farm.series.names import HELD_OUT, Kind, classify, direction, step_place
from farm.util.text import decode_text

_QUALIFIERS = (
    rb"train|training|val|valid|validation|eval|test|total|lm|grad|gradient|learning|loss|avg|average|mean|global|"
    rb"best|max|min|running|policy|value|aux|current|final|clip|(?:d|g|disc|gen|discriminator|generator)(?=\ loss)"
)
# A name and its value, as in `'loss': 1`, `| lm loss: 1`, `loss=1` or `loss 1`, with an optional unit.
PAIR = re.compile(
    rb"""
    (?:
        (?:(?P<double>")|')(?=[^\s'",:;)\]}a-z_\x80-\xff]{0,30}[a-z_\x80-\xff])
            (?P<quoted>(?(double)[^"\n]|[^'"\n]){1,250})(?(double)"|')\ *[:=]
      | (?<=\|)\ *(?P<cell>[a-z][\w/.-]{0,60}(?:\ [\w/.()-]{1,30}){1,6}?)\ *[:=]
      | (?<![\w/.@-])(?P<word>(?:(?:%s)\ ){0,2}[a-z_][\w/.@-]{0,120})\ *[:=]
      | (?<![\w/.@-])(?P<spaced>(?:(?:%s)\ ){0,2}(?:\w{1,30}[_/])?
            (?:loss|lr|rate|norm|step|iter|iteration|epoch|batch|acc|accuracy|ppl|time|mfu|reward|scale
              |entropy|epsilon|episode|kl|score|(?<=_)return|(?:rew|reward|return)_mean
              |err[dg]|loss_?[dg]|(?:d|g|disc|gen|ae)loss))\ (?!\ *[:=])
    )
    \ *(?:(?:(?:tensor|array|(?:np|numpy)\.\w+)\(\[?|\[)['"]?\ *|['"]\ *)?
    (?P<value>%s|true|false)
    (?:
        (?P<size>(?-i:[KMB]))(?:\((?P<exact>\d+)\))?
      | (?P<total>/\ *\d+)
      | [mun]?s|[kmgt]i?b|x|it/s|sec
    )?
    (?![\w]|[-:.]\d)
    """
    % (_QUALIFIERS, _QUALIFIERS, NUMBER),
    re.IGNORECASE | re.VERBOSE,
)
_BRACE = re.compile(rb"""(?:['"]([a-z_]{1,60})['"]: *)?\{|\}""", re.IGNORECASE)
_AVERAGE = re.compile(rb"(?i) +\( *(%s)\)" % NUMBER)
RESULT_KINDS = frozenset((Kind.LOSS, Kind.EVAL_LOSS, Kind.EVAL, Kind.GRAD_NORM, Kind.REWARD))
_MEASURES = RESULT_KINDS | {Kind.LR}


def name_of(written: bytes) -> str:
    name = decode_text(written)
    if "\\" in name:
        with suppress(ValueError):
            # JSON spells all but ASCII with escapes, which may even give half a character.
            return str(json.loads(f'"{name}"')).encode(errors="replace").decode()
    return name


def parent_keys(text: bytes) -> Callable[[int], str]:
    """Returns a function that gives the key of the dict around a position: `val` in `{"val": {"loss": 1}}`."""
    starts, parents, enclosing = [0], [""], []
    for brace in _BRACE.finditer(text):
        if brace[0] != b"}":
            enclosing.append(decode_text(brace[1] or b""))
        elif enclosing:
            enclosing.pop()
        starts.append(brace.end())
        parents.append(enclosing[-1] if enclosing else "")
    return lambda position: parents[bisect(starts, position) - 1]


def is_measure(name: str) -> bool:
    """False for `val` in `val: 10,000`, which may count the examples."""
    kind = classify(name)[0]
    return kind in _MEASURES and (kind is not Kind.EVAL or direction(name) != "both")


def is_switch(name: str, pair: re.Match[bytes]) -> bool:
    """True for a setting such as `local_loss: False` or `do_eval=True`, whose name would pass for a result's."""
    return pair["value"].lower() in FLAGS and classify(name)[0] in _MEASURES


def average_span(text: bytes, pair: re.Match[bytes]) -> slice:
    """Returns where the 0.6 is in `loss: 0.5 (0.6)`, or the value itself if no average follows it."""
    average = _AVERAGE.match(text, pair.end())
    return slice(*average.span(1)) if average else value_span(pair)


def value_or_broken_average(text: bytes, pair: re.Match[bytes]) -> slice:
    """In `loss: 0.5 (nan)` the average is taken, since it is all that shows a NaN between two lines."""
    average = average_span(text, pair)
    is_broken = text[average].lstrip(b"+-")[:1].isalpha() and classify(decode_text(pair[0]))[0] is Kind.LOSS
    return average if is_broken else value_span(pair)


def step_among(pairs: dict[str, re.Match[bytes]], step_name: str | None) -> str | None:
    priorities = {}
    for name, match in pairs.items():
        is_whole = WHOLE_NUMBER.fullmatch(match["value"])
        is_rounded = match["size"] and match["value"][:1].isdigit()
        if not is_whole and not is_rounded:
            continue
        if name == step_name:
            return name
        priority = step_place(" ".join(word for word in name.split() if word.lower() not in HELD_OUT))
        if name.lower() in ("batch", "steps") and match["total"]:
            priority = 100
        if priority is not None and step_name is None:
            priorities[name] = priority
    return min(priorities, key=priorities.__getitem__, default=None)


def value_span(match: re.Match[bytes]) -> slice:
    if match["exact"]:
        return slice(*match.span("exact"))
    return slice(match.start("value"), match.end("size" if match["size"] else "value"))
