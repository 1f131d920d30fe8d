"""Reads the numbers that a checkpoint is labelled with, such as the 80 in step_80/ or in {"global_step": 80}."""

from __future__ import annotations

import os
import re
from typing import Any

from .hooks import Hook

HOOK = Hook("checkpoint saving", "saves")
_COUNTER = re.compile(r"step|iter|epoch|update|batches|samples|tokens")
_SETTING = re.compile(r"^_|max|total|per_|size|interval|every|warm|accum|best")
_SHARD = re.compile(r"rank_?\d+|states_\d+|\d+-of-\d+")
_MAX_KEYS = 64


def labels_of(contents: Any, target: Any) -> list[int]:
    """`target` is a path or an open file. Only its last two parts count, because the others name the job's folder."""
    path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", "")
    name = "/".join(str(path).split(os.sep)[-2:]) if isinstance(path, (str, os.PathLike)) else ""
    labels = {int(number) for number in re.findall(r"(?<![0-9.])[0-9]{1,15}(?![0-9]|\.[0-9])", _SHARD.sub("", name))}
    # A scheduler's state, which has `last_epoch`, holds numbers that nobody calls a checkpoint by.
    if isinstance(contents, dict) and len(contents) <= _MAX_KEYS and "last_epoch" not in contents:
        for key, value in contents.items():
            if type(value) is int and _COUNTER.search(str(key)) and not _SETTING.search(str(key)):
                labels.add(value)
    return sorted(labels)
