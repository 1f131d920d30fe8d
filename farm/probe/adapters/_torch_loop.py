"""Publishes the calls of a training loop that no update's metrics depend on."""

import functools
import sys
from typing import Any

import torch

from .. import loop_calls
from ..topics import Topic
from ._torch_compile import LOOP, publish

_scheduler_depth = 0


def publish_first(topic: Topic, count: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Publishes a method's first `count` arguments before it runs."""
    publish(topic, *[*args, *kwargs.values()][:count])
    return original(*args, **kwargs)


def _publish_new(topic: Topic, original: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
    original(made, *args, **kwargs)
    publish(topic, made)


def _scheduler_step(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _scheduler_depth
    if torch.compiler.is_compiling():
        return original(scheduler, *args, **kwargs)
    # A scheduler that is made of others steps them.
    _scheduler_depth += 1
    try:
        result = original(scheduler, *args, **kwargs)
    finally:
        _scheduler_depth -= 1
    if not _scheduler_depth and sys._getframe(2).f_code.co_name not in ("_initial_step", "__init__"):
        if (args or kwargs) and any(each is not None for each in (*args, *kwargs.values())):
            publish(loop_calls.SCHEDULER_ARGUMENT, scheduler)
        publish(loop_calls.SCHEDULER, scheduler)
    return result


def attach() -> None:
    for path in ("optim.Optimizer.zero_grad", "nn.Module.zero_grad"):
        LOOP.wrap(torch, path, functools.partial(publish_first, loop_calls.ZERO_GRAD, 1))
    LOOP.wrap(torch, "optim.Optimizer.__init__", functools.partial(_publish_new, loop_calls.NEW_OPTIMIZER))
    for kind in {each for each in vars(torch.optim.lr_scheduler).values() if isinstance(each, type)}:
        if "step" in vars(kind) and kind.__module__ == "torch.optim.lr_scheduler":
            LOOP.wrap(kind, "step", _scheduler_step)
            LOOP.wrap(kind, "__init__", functools.partial(_publish_new, loop_calls.NEW_SCHEDULER))
