"""Small conversions between text and values."""

import re
from collections.abc import Callable, Iterable
from math import isfinite

import webencodings

# The escape sequences of ECMA-48: CSI, the strings (OSC, DCS, SOS, PM, APC), and short ones such as `ESC ( B`.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\x9c\n]*(?:\x07|\x1b\\|\x9c)|[ -/]*[0-~])")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_AMOUNT = r"(?<!\d)(\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"{_AMOUNT} *({'|'.join(sorted(_SECONDS, key=len, reverse=True))}) *")


def text_decoder(errors: str = "replace") -> Callable[..., str]:
    """Returns `decode(data, final=False)` for the chunks of one stream: UTF-8, or what its byte order mark names."""
    decode: Callable[..., str] = webencodings.IncrementalDecoder("utf-8", errors).decode
    return decode


def decode_text(data: bytes, errors: str = "replace") -> str:
    return text_decoder(errors)(data, final=True)


def strip_terminal_codes(text: str) -> str:
    """Removes escape sequences, and the controls that a terminal does not show: NUL, the bell and the two shifts."""
    text = _ESCAPE.sub("", text.replace("\0", "").replace("\x9b", "\x1b["))
    return text.replace("\x07", "").replace("\x0e", "").replace("\x0f", "")


def parse_duration(written: object) -> float:
    """Converts `90`, `30m` or `1h30m` to seconds."""
    text = str(written).strip().lower()
    if re.fullmatch(_AMOUNT, text):
        return float(text)
    if text and not _DURATION_PART.sub("", text):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))
    raise ValueError(f"{written!r} is not a duration such as 90s, 30m or 1h30m")


def parse_age(written: object) -> float:
    """A duration that must have its unit, since someone who writes 30 means days and not seconds."""
    if re.fullmatch(_AMOUNT, text := str(written).strip()) and float(text):
        raise ValueError(f"{text} needs a unit: write {text}d for days, or {text}h for hours")
    return parse_duration(written)


def show_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def show_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def show_number(value: float) -> str:
    return f"{value:.6g}" if isfinite(value) else str(value).replace("nan", "NaN")


def show_names(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if listed[limit:] else "")


def plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}" + ("" if count == 1 else "es" if noun.endswith("ss") else "s")
