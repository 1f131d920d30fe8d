"""Small conversions between text and values."""

import codecs
import re
from collections.abc import Iterable
from math import isfinite

from farm.util.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_AMOUNT = r"(\d+\.?\d*|\.\d+)"
_DURATION_PART = re.compile(rf"{_AMOUNT} *({'|'.join(sorted(_SECONDS, key=len, reverse=True))}) *")


def wide_encoding(start: bytes) -> str | None:
    """Returns the encoding if a file's first bytes show UTF-16 or UTF-32, and otherwise None."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 8 and 0 not in start[0:8:2] and not any(start[1:8:2]):
        return "utf-16-le"
    return "utf-16-be" if len(start) >= 8 and 0 not in start[1:8:2] and not any(start[0:8:2]) else None


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode(wide_encoding(data) or "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: not UTF-8 text; save the file as UTF-8") from None


def parse_duration(written: object) -> float:
    """Converts `90`, `30m` or `1h30m` to seconds."""
    text = str(written).strip().lower()
    if re.fullmatch(_AMOUNT, text):
        return float(text)
    if text and not _DURATION_PART.sub("", text):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))
    raise ValueError(f"{written!r} is not a duration such as 90s, 30m or 1h30m")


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
