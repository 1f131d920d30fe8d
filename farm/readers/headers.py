"""Finds a table's header, and understands the column names of W&B's and TensorBoard's exports."""

import re
from collections.abc import Collection
from typing import NamedTuple

from farm.readers.base import FileHead
from farm.readers.cells import number_text
from farm.readers.csv_rows import split_line
from farm.readers.records import MESSAGE_NAMES
from farm.series.names import HELD_OUT, Kind, classify, is_whole_loss, step_place, words_of

MAX_COLUMNS = 10_000
WALL_TIME = "Wall time"
"""The first column of a scalar that was downloaded from TensorBoard."""
_DELIMITERS = ",;\t|"
_VALUE = re.compile(r"[:=] *[-\d]|^[-+.,\d]+$|^[-+]?[\d.,]+[eE][-+]?\d+$|^#\w+[!?]|^-?(?i:nan|inf)$")
_SPLITS = HELD_OUT | {"train", "training"}


class Header(NamedTuple):
    delimiter: str
    names: list[str]


def find_header(line: str, named: Collection[str] = (), *, spaces: bool = False) -> Header | None:
    """Returns the header that this line is, if it has at least one known name. Spaces separate only if asked to."""
    # numpy writes its header as a comment.
    line = line.lstrip("# \ufeff").rstrip(" ")
    header = max((Header(each, split_line(line, each)) for each in _DELIMITERS), key=lambda each: len(each.names))
    if spaces and len(header.names) == 1:
        header = Header(" ", split_line(line, " "))
    filled = [name.rpartition(" - ")[2] for name in header.names[:MAX_COLUMNS] if name]
    if len(filled) < 2 and not (len(header.names) == 1 and re.fullmatch(r"[\w/]+", header.names[0])):
        return None
    if has_values(filled) and not _names_step_and_metric(filled, named):
        return None
    is_known = any(name.lower() in ("value", *MESSAGE_NAMES) or is_metric(name, named) for name in filled)
    return header if is_known else None


def has_values(names: list[str]) -> bool:
    """True if some of the cells look like data, as the names `mAP_0.5:0.95`, `k=5` and `0` do too."""
    return any(_VALUE.search(name.rpartition(" - ")[2]) for name in names)


def _names_step_and_metric(cells: list[str], named: Collection[str]) -> bool:
    # In `step,10,loss,0.5`, each name is followed by its value.
    if all(map(number_text, cells[1::2])) and not any(map(number_text, cells[::2])):
        return False
    names = [cell for cell in cells if not _VALUE.search(cell) and is_metric(cell, named)]
    counts = [name for name in names if step_place(name) is not None or classify(name)[0] is Kind.EPOCH]
    return 0 < len(counts) < len(names) and not any(re.search(r"[ \[]\d", name) for name in names)


def is_metric(name: str, named: Collection[str]) -> bool:
    return name in named or step_place(name) is not None or classify(name)[0] is not Kind.OTHER


def wandb_columns(names: list[str], named: Collection[str]) -> dict[str, dict[str, str]]:
    """For a chart that W&B exported, with columns such as `RUN - train/loss`, returns each run's columns by metric."""
    parts = {name: name.rpartition(" - ") for name in names if " - " in name}
    if any(name in named for name in parts):
        return {}
    if not any(f"{name}__MIN" in parts for name in parts):
        # A table of one's own may have `train - loss` and `val - loss`, or `loss - train`.
        has_metric = any(classify(metric)[0] is not Kind.OTHER for _, _, metric in parts.values())
        has_splits = {run.lower() for run, _, _ in parts.values()} <= _SPLITS
        if has_splits or not has_metric or len(parts) < sum(map(bool, names)) - 1:
            return {}
    runs: dict[str, dict[str, str]] = {}
    for name, (run, _, metric) in parts.items():
        if not metric.endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[metric] = name
    return runs


def downloaded_tag(head: FileHead) -> str:
    """Returns the metric that a download from TensorBoard holds, which only its file's name tells, or else `Value`."""
    if "Value" in head.named:
        return "Value"
    # A browser numbers the copies of a download.
    stem = re.sub(r" ?\(\d+\)$", "", head.stem)
    if found := re.fullmatch(r"run[-_].*?[-,]tag[-_](.+)", stem):
        # TensorBoard writes a tag's slashes as underscores.
        return next((name for name in head.named if name.replace("/", "_") == found[1]), found[1])
    # Otherwise the name may be the run's, so only a name that says nothing else is believed.
    words = [word for word in words_of(stem) if word not in HELD_OUT]
    return stem if stem in head.named or is_whole_loss(" ".join(words)) else "Value"
