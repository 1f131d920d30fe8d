"""Keeps the probe out of the code that torch.compile traces."""

from typing import Any

import torch
from torch._compile import _disable_dynamo

from ..hooks import Hook
from ..topics import Topic
from ..training import tracker

LOOP = Hook("loop calls", "loop")
_COMPILE = Hook("torch.compile", "fingerprints")
run_untraced: Any = Hook.run
"""Runs work under a hook. It is replaced once the job compiles, so look it up in this module at each call."""


def publish(topic: Topic, *args: Any) -> None:
    if not (torch.compiler.is_compiling() or tracker.inside_engine) and topic.listeners:
        run_untraced(LOOP, topic.publish, *args)


def _note_compile(*_: Any, **__: Any) -> None:
    """Hiding from torch.compile costs time at each step, so we hide only from now on."""
    global run_untraced
    run_untraced = _disable_dynamo(Hook.run)
    tracker.fingerprints.ignore_inputs()


def attach() -> None:
    _COMPILE.after(torch, "compile", _note_compile)
