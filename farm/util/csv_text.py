"""Writes rows as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from farm.util.excerpts import printable


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        cells = (printable(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns))
        writer.writerow(re.sub(r"\A(?=\s*[=+@-])", "'", cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()
