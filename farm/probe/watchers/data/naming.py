"""Tells from the user's own names whether an evaluation is meant to be of held-out data or of the training set."""

from __future__ import annotations

import itertools
import linecache
import re
from typing import Any

from ... import sources

_HELD_OUT = {"val", "valid", "validation", "validate", "test", "dev", "held", "heldout", "holdout", "unseen"}
_TRAINING = {"train", "training", "tr", "trn"}
_MAX_FRAMES = 4


def _meaning(text: str) -> str:
    # On their own, these are a device and a mask.
    text = re.sub(r"\b(dev|valid)\b(?![('\"])", "", text)
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()))
    # These are often written as one word with what follows them.
    words |= {match[1] for each in words if (match := re.fullmatch(r"(val|test|train)(set|loader|data|x|y)", each))}
    held_out, training = not words.isdisjoint(_HELD_OUT), not words.isdisjoint(_TRAINING)
    return "both" if held_out and training else "held-out" if held_out else "training" if training else ""


def purpose(data: list[Any]) -> str:
    """`held-out`, `training` or empty. `data` is the evaluation's tensor, and its loader and dataset."""
    variables = sources.user_variables()
    names = " ".join(name for name, value in variables.items() if value is not None and id(value) in map(id, data))
    # A loop may evaluate several splits with the same lines.
    values = (variables.get(name) for name in ("split", "phase", "name", "key"))
    split = next((each for each in values if type(each) is str and each in _HELD_OUT | _TRAINING), "")
    lines = []
    for frame in itertools.islice(sources.user_frames(), _MAX_FRAMES):
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
        # Calls such as `trainer.train()` and `test_model()` say nothing about the data.
        lines.append(re.sub(r"\b(train|test_)\w*\(", "(", line))
    innermost = next(sources.user_frames(), None)
    function = innermost.f_code.co_name if innermost else ""
    function = "" if function.startswith("test_") and function != "test_step" else function
    meanings = [_meaning(text) for text in (split, names, *lines)]
    if meaning := next(filter(None, meanings), ""):
        # One tensor under both kinds of name is a leak. One line with both says nothing.
        return meaning if meaning != "both" else "held-out" if meanings[1] == "both" else ""
    return "held-out" if _meaning(function) == "held-out" else ""
