"""What a metric's name says about it."""

from __future__ import annotations

import re
from enum import Enum
from functools import lru_cache


class Kind(str, Enum):
    LOSS = "loss"
    """A training loss, or a part of one."""
    EVAL_LOSS = "eval_loss"
    EVAL = "eval"
    """Another measure of quality on held-out data; not its run time or throughput."""
    GRAD_NORM = "grad_norm"
    LR = "lr"
    REWARD = "reward"
    STEP_TIME = "step_time"
    """How long one step took, in the script's own unit."""
    LOSS_SCALE = "loss_scale"
    SKIPPED = "skipped"
    """Above zero where loss scaling skipped a step."""
    SYNC = "sync"
    """The accumulation flag."""
    EPOCH = "epoch"
    MEMORY = "memory"
    OTHER = "other"


@lru_cache(maxsize=4096)
def classify(name: str) -> tuple[Kind, int]:
    """The name's kind, and its place among names of that kind: the lowest is taken for the whole."""
    words = re.findall(r"[a-z]+", name.lower())
    text = " ".join(words)
    if {"reward", "rewards"} & set(words):
        return Kind.REWARD, 0
    if "loss scale" in text:
        return Kind.LOSS_SCALE, 0
    if {"eval", "val", "valid", "validation", "test"} & set(words):
        return (Kind.EVAL_LOSS if "loss" in words else Kind.EVAL), len(words)
    if "loss" in words:
        whole = ["loss", "total loss", "train loss", "lm loss"]
        return Kind.LOSS, whole.index(text) if text in whole else len(whole)
    for kind, endings in (
        (Kind.GRAD_NORM, ("grad norm", "grdn")),
        (Kind.LR, ("lr", "learning rate")),
        (Kind.STEP_TIME, ("step time", "iteration time")),
        (Kind.SKIPPED, ("skipped",)),
        (Kind.SYNC, ("sync gradients",)),
        (Kind.EPOCH, ("epoch",)),
        (Kind.MEMORY, ("memory",)),
    ):
        if text.endswith(endings):
            return kind, len(words)
    return Kind.OTHER, 0
