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


def _meaning_of_names(names: list[str], if_both: str) -> str:
    # A single name with both words, such as `train_val_loader`, holds the training set.
    meanings = {"training" if each == "both" else each for each in map(_meaning, names)} - {""}
    return if_both if len(meanings) > 1 else "".join(meanings)


def purpose(given: list[Any], behind: list[Any]) -> str:
    """`held-out`, `training` or empty, from the nearest name that says which.

    `given` is the evaluation's tensor and loader, and `behind` the dataset and the tensor that they are taken from.
    """
    variables = sources.user_variables()
    frames = list(itertools.islice(sources.user_frames(), _MAX_FRAMES))
    # A function may call its argument `val_loader`, and be given the training loader.
    parameters = {name for each in frames for name in each.f_code.co_varnames[: each.f_code.co_argcount]}

    def names_of(values: list[Any]) -> list[str]:
        return [name for name, value in variables.items() if value is not None and id(value) in map(id, values)]

    # A loop may evaluate several splits with the same lines.
    splits = (variables.get(name) for name in ("split", "phase", "name", "key"))
    evidence = [_meaning(f"'{each}'") for each in splits if type(each) is str and each in _HELD_OUT | _TRAINING]
    evidence.append(_meaning_of_names([each for each in names_of(given) if each not in parameters], "held-out"))
    for frame in frames:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
        line = re.sub(r"\w+", lambda word: "" if word[0] in parameters else word[0], line)
        # Calls such as `trainer.train()` and `test_model()` say nothing about the data.
        evidence.append(_meaning(re.sub(r"\b(train|test_)\w*\(", "(", line)))
    evidence += [_meaning_of_names(names_of(each), "training") for each in (given, behind)]
    # Lightning calls these steps itself.
    if frames and frames[0].f_code.co_name in ("validation_step", "test_step"):
        evidence.append("held-out")
    return next(filter(None, evidence), "").replace("both", "")
