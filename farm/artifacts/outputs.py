"""Reads inference outputs as named arrays, of numbers or of text."""

import csv
import hashlib
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from farm.artifacts.safetensors_file import read_safetensors
from farm.artifacts.tensors import Damaged, Tensor, is_finite
from farm.artifacts.torch_file import read_torch_file, tensors_in
from farm.events.artifacts import Output
from farm.series.names import words_of
from farm.util.masking import shorten
from farm.util.text import decode_text

MAX_TEXT_BYTES = 256 << 20
_SAMPLES, _SAMPLED_ARRAYS = 256, 32
# These patterns are matched against the last part of a dotted name, split into lower-case words.
_PREDICTIONS = re.compile(
    r"\b(pred|prediction|predicted|output|logit|score|prob|probabilitie|generated|generation|completion|response)s?\b"
)
_NOT_PREDICTIONS = re.compile(
    r"\b(id|idx|index|label|target|input|prompt|question|reference|mask|true|truth|gold|file|filename)s?$"
)
_TIMING = re.compile(
    r"\b(latency|latencies|elapsed|throughput|timestamp|per sec(ond)?|time (taken|spent|per|s|sec))\b"
    r"|\b(time|runtime|walltime|timing|duration|second|sec|ms|date|datetime|path|filepath)s?$"
)


def _words(name: str) -> str:
    return " ".join(words_of(name.rpartition(".")[2]))


def _is_timing(name: str) -> bool:
    return bool(_TIMING.search(_words(name))) and not _words(name).startswith(("pred ", "predicted "))


def read_output(path: Path) -> dict[str, Tensor]:
    """Returns the file's arrays by name. Timings and paths are left out, since they differ in every run."""
    try:
        arrays = _read(path)
    except OSError as error:
        raise Damaged(f"cannot be read ({error.strerror or 'its data is not valid'})") from None
    except (ValueError, RecursionError, EOFError, OverflowError, csv.Error, zipfile.BadZipFile):
        what = f"it is cut short, or is not a {path.suffix or 'text'} file of plain numbers or text"
        raise Damaged(f"cannot be read ({what})") from None
    results = {name: each for name, each in arrays.items() if not _is_timing(name)}
    return {name or "values": tensor for name, tensor in (results or arrays).items()}


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    if path.suffix in (".pt", ".pth"):
        return tensors_in(read_torch_file(path))
    if path.suffix == ".npy":
        return {"": Tensor.of(np.load(path, mmap_mode="r", allow_pickle=False))}
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return {name: Tensor.of(archive[name]) for name in archive.files}
    if path.stat().st_size > MAX_TEXT_BYTES:
        limit = f"text outputs are read up to {MAX_TEXT_BYTES >> 20} MiB"
        raise Damaged(f"cannot be read ({limit}; save it as npy or safetensors)")
    text = decode_text(path.read_bytes(), errors="backslashreplace")
    lines = [line for line in text.splitlines() if line.strip()]
    if path.suffix in (".jsonl", ".ndjson"):
        return _flatten([json.loads(line) for line in lines], "")
    if path.suffix == ".json":
        return _flatten(json.loads(text), "")
    return _flatten(_number_table(lines) or (path.suffix in (".csv", ".tsv") and _mixed_table(lines)) or lines, "")


def _mixed_table(lines: list[str]) -> dict[str, list[Any]] | None:
    """Reads a table in which some columns are text. Returns None if the lines are not a table."""
    rows = list(csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))) if lines else []
    if len(rows) < 2 or any(len(row) != len(rows[0]) for row in rows):
        return None
    has_header = len(set(rows[0])) == len(rows[0]) and not any(cell and _as_numbers([cell]) for cell in rows[0])
    names = rows[0] if has_header else [f"column {number}" for number in range(1, len(rows[0]) + 1)]
    columns = zip(names, zip(*rows[has_header:], strict=True), strict=True)
    return {name or "index": _as_numbers(cells) or list(cells) for name, cells in columns}


def _as_numbers(cells: Sequence[str]) -> list[float] | None:
    """pandas writes NaN as an empty cell."""
    try:
        return [float(cell or "nan") for cell in cells] if any(cells) else None
    except ValueError:
        return None


def _number_table(lines: list[str]) -> list[Any] | None:
    """Reads rows of numbers, with or without a header. Returns None if the lines are anything else."""
    rows = [re.findall(r"[^\s,;\[\]]+", line) for line in lines]
    with suppress(ValueError):
        return [[float(cell) for cell in row] for row in rows]
    with suppress(ValueError):
        return [dict(zip(rows[0], map(float, row), strict=True)) for row in rows[1:]]
    return None


def _flatten(value: Any, name: str) -> dict[str, Tensor]:
    """Turns a JSON value into arrays with dotted names. A list of records gives one array for each key."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        keys = dict.fromkeys(key for row in value for key in row)
        value = {key: [row[key] for row in value if key in row] for key in keys}
    if isinstance(value, dict):
        parts = (_flatten(each, f"{name}.{key}".lstrip(".")) for key, each in value.items())
        return {key: tensor for part in parts for key, tensor in part.items()}
    leaves = _leaves(value)
    if all(leaf is None for leaf in leaves) and not isinstance(value, list):
        return {}
    if any(isinstance(leaf, str | dict) for leaf in leaves):
        return {name: Tensor.of(np.array([str(leaf) for leaf in leaves], dtype=object))}
    # Many JSON writers turn NaN into null.
    dtype = np.int64 if all(isinstance(leaf, int) for leaf in leaves) else np.float64
    try:
        return {name: Tensor.of(np.array(value, dtype=dtype))}
    except ValueError:
        return {name: Tensor.of(np.array(leaves, dtype=dtype))}


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list) else [value]


def summarise(arrays: dict[str, Tensor], output: Output) -> Output:
    """Fills in `output`, with a sample of the values that later runs can be compared with."""
    output.values = sum(tensor.size for tensor in arrays.values())
    output.non_finite = [name for name, tensor in arrays.items() if not is_finite(tensor)]
    results = _predictions(arrays)
    largest = max((tensor.size for tensor in results.values()), default=0)
    if not largest:
        output.problem = "is empty"
    elif not output.non_finite:
        descriptions = [
            _describe_if_constant(name, tensor) for name, tensor in results.items() if tensor.size == largest
        ]
        output.constant = descriptions[0] if all(descriptions) else ""
        digest = hashlib.sha256()
        for name, tensor in arrays.items():
            if tensor.dtype.startswith(("object", "str", "bytes")):
                digest.update(repr(tensor.raw().tolist()).encode(errors="replace"))
            elif tensor.size and len(output.samples) < _SAMPLED_ARRAYS:
                stride = tensor.size // _SAMPLES | 1
                sample = np.concatenate([chunk[::stride] for chunk in tensor.chunks()])
                output.samples[name], output.shapes[name] = sample.real.astype(float).tolist(), list(tensor.shape)
        output.text_digest = digest.hexdigest()[:16]
    return output


def _predictions(arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    """Picks out the predictions, so that inputs and labels saved beside them cannot hide that they are constant."""
    named = {name: each for name, each in arrays.items() if _PREDICTIONS.search(_words(name)) and each.size != 1}
    return named or {name: each for name, each in arrays.items() if not _NOT_PREDICTIONS.search(_words(name))} or arrays


def _describe_if_constant(name: str, tensor: Tensor) -> str:
    if tensor.size < 2:
        return ""
    first = next(tensor.chunks())[0]
    if all((chunk == first).all() for chunk in tensor.chunks()):
        return f"all {tensor.size} values of {name} are {shorten(str(first), 60)}"
    rows = tensor.raw()
    if rows.ndim > 1 and len(rows) > 1 and all((row == rows[0]).all() for row in rows):
        return f"all {len(rows)} rows of {name} are the same"
    return ""
