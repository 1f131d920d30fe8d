"""The ways in which a log writes a number."""

import math
import re

# Thousands are separated by commas (also in India's way), apostrophes, underscores or several points. Where a space
# separates them, only what follows shows that it is one number.
_GROUPED = (
    rb"(?:\d{1,3}(?:[,'_]\d{3})+|\d\d?(?:,\d\d)+,\d{3}|\d{1,3}(?:\.\d{3}){2}(?![.,]?\d))(?!\d)(?:\.\d+)?"
    rb"|\d{1,3}(?:[ ]\d{3}){1,4}(?=[ ]?(?:[|;]|[,:][ ])|[ ](?:train.)?loss)"
)
# Lightning prints `nan.0`, and C programs on Windows print `1.#QNAN` and `nan(ind)`.
_NOT_FINITE = rb"nan(?:\.0)?|inf(?:inity|\.0)?|1\.[#](?:inf|ind|[qs]nan)0*"
NUMBER = rb"[-+]?(?:%s|%s|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)" % (_NOT_FINITE, _GROUPED)
WHOLE_NUMBER = re.compile(rb"(?i)\d[\d,'_ ]*(?:\.0*)?|\d+(?:\.\d{3}){2,}|\d(?:\.\d+)?e\+\d+")
SIZES = {b"K": 1e3, b"M": 1e6, b"B": 1e9}
FLAGS = {b"true": 1.0, b"false": 0.0}


def read_number(text: bytes) -> float:
    """Raises ValueError if the text is not a number."""
    try:
        return float(text)
    except ValueError:
        if size := SIZES.get(text[-1:]):
            return read_number(text[:-1].rstrip(b"KMB")) * size
        if text.lower() in FLAGS:
            return FLAGS[text.lower()]
        whole, _, fraction = text.lower().partition(b".")
        if fraction.startswith(b"#"):
            return math.copysign(math.inf, float(whole)) if fraction.startswith(b"#inf") else math.nan
        if whole.lstrip(b"+-").isalpha():
            return float(whole)
        return float(text.translate(None, b",'_ ." if b"." in fraction else b",'_ "))
