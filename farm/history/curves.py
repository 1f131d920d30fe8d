"""Reads the curves of many stages, several times faster than unpacking their whole traces."""

import zlib
from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from farm.history.rows import RowReader
from farm.model.curve import Curve

_BATCH = 50
# Only the end of the curves has two braces before this key. The facts that follow may be far larger than they are.
_END = b'}},"leads":'


class _Stored(TypedDict):
    curves: dict[str, Curve]


_CURVES = TypeAdapter(_Stored)


def read_curves(reader: RowReader, ids: Sequence[int]) -> Iterator[tuple[int, dict[str, Curve]]]:
    for start in range(0, len(ids), _BATCH):
        for row_id, row in reader.rows(ids[start : start + _BATCH], "trace").items():
            try:
                head, is_cut, _ = zlib.decompress(row.trace).partition(_END)
                curves = _CURVES.validate_json(head + b"}}}" if is_cut else head)["curves"]
            except (zlib.error, ValueError, TypeError):
                reader.note(row, "damaged curves")
            else:
                yield row_id, {name: each for name, each in curves.items() if 0 < len(each.steps) == len(each.values)}
