"""Decodes torch's 8-bit floats, which NumPy does not have."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

# The bits of the mantissa, the bias of the exponent, and the bytes that stand for NaN.
FORMATS = {
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2": (2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
    "float8_e8m0fnu": (0, 127, (0xFF,)),
}


@cache
def values_of(dtype: str) -> NDArray[np.float32]:
    """The value of each of the 256 bytes."""
    bits, bias, nans = FORMATS[dtype]
    codes = np.arange(256)
    if bits:
        exponent, mantissa = divmod(codes & 0x7F, 1 << bits)
        values = ((exponent > 0) + mantissa / (1 << bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
        values[0x80:] *= -1
    else:
        values = 2.0 ** (codes - bias)
    values[list(nans)] = np.nan
    if dtype == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    return np.asarray(values, np.float32)


def rounding_of(dtype: str) -> tuple[float, float]:
    """How far a cast to this dtype may move a value: as a share of it, and absolutely for values near zero."""
    bits, bias, _ = FORMATS[dtype]
    return 2.0 ** -(bits + 1), 2.0 ** (-bias - bits)
