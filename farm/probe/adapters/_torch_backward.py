"""Sees backward passes, both through `torch.autograd.backward` and straight through autograd's engine."""

from __future__ import annotations

from typing import Any

import torch
from torch._compile import _disable_dynamo

from .. import loop_calls
from ..hooks import Hook
from ..imports import when_imported
from ..training import tracker
from . import _torch_compile
from ._torch_compile import LOOP
from ._torch_steps import observer

# A backward pass also marks earlier clipping as out of date.
_HOOK = Hook("backward", "loss", "backwards", "grad_norm")
_ARGUMENTS = "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad"


def _watch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    roots = args[0] if args else kwargs.get("tensors")
    gradients = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
    _torch_compile.run_untraced(_HOOK, observer.note_backward, roots, gradients)
    # Activation checkpointing calls backward from inside backward.
    observer.backward_depth += 1
    try:
        result = original(*args, **kwargs)
    finally:
        observer.backward_depth -= 1
    if loop_calls.BACKWARD_DONE.listeners and not (observer.backward_depth or tracker.inside_engine):
        _torch_compile.run_untraced(LOOP, loop_calls.BACKWARD_DONE.publish)
    return result


_backward = _disable_dynamo(_watch, recursive=False)


def _attach_to_engine() -> None:
    class Engine(torch._C._ImperativeEngine):
        """Megatron calls the engine itself, because `backward` refuses an output whose memory has been freed."""

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            run = super().run_backward
            given = {} if observer.backward_depth else dict(zip(_ARGUMENTS, args), **kwargs)
            # `torch.autograd.grad` comes this way too, and is no pass of training.
            if not given.get("accumulate_grad"):
                return run(*args, **kwargs)
            # A loss is given a gradient too. A freed output has one value, of garbage, but it has a dimension.
            gradients = [each for each in given.get("grad_tensors", ()) if each is not None and each.dim()]
            return _backward(lambda *_: run(*args, **kwargs), given.get("tensors"), gradients)

    code = Engine.run_backward.__code__
    when_imported("torch._dynamo", lambda dynamo: _HOOK.run(dynamo.eval_frame.skip_code, code))
    torch.autograd.Variable._execution_engine = Engine()


def attach() -> None:
    _HOOK.wrap(torch, "autograd.backward", _backward)
    _HOOK.run(_attach_to_engine)
