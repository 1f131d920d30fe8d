"""Tells a model's training passes from its other passes, and limits how long their inputs are read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import loop_calls, module_calls
from ...hooks import Hook
from ...topics import Topic
from ...training import tracker
from . import hashes

HOOK = Hook("model inputs", "batches")
TRAINING = Topic()
"""`(pass)`, before a trainable model runs with gradients on, until the allowance is used up."""
EVALUATION = Topic()
"""`(pass)`, before a module runs with gradients off, or in eval mode after it has trained in train mode."""
EARLY_UPDATES = 12
# After the early updates, inputs on the CPU are read for as long as these last. That takes about 10 ms in all.
_MAX_UPDATES, _MAX_PASSES, _MAX_BYTES = 128, 1024, 4 << 20


class Pass:
    def __init__(self, call: module_calls.Call) -> None:
        self.module, self.call = call.module, call

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """The tensors that it is given, other than the outputs of earlier modules."""
        return [each for _, each in hashes.tensors_in((self.call.args, self.call.kwargs)) if each.grad_fn is None]

    @functools.cached_property
    def excerpts(self) -> list[tuple[bytes, int]]:
        """For each input, the bytes of its excerpt and the number of samples in them."""
        found = [(hashes.bytes_of(rows), len(rows)) for rows in map(hashes.excerpt, self.inputs)]
        if tracker.updates >= EARLY_UPDATES:
            _allowance.bytes -= sum(len(data) for data, _ in found)
        return found

    @functools.cached_property
    def samples(self) -> list[int]:
        """A hash of each sample of the first input."""
        return hashes.row_hashes(*self.excerpts[0])


class _Allowance:
    passes, bytes = _MAX_PASSES, _MAX_BYTES


_allowance = _Allowance()
_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_trained_in_train_mode: set[int] = set()
_on_close: list[tuple[Hook, Callable[[], None]]] = []


def is_trained(module: Any) -> bool:
    return id(module) in _trained


def on_close(hook: Hook, listener: Callable[[], None]) -> None:
    """Calls the listener when no more training passes will be published."""
    _on_close.append((hook, listener))


def on_fresh_start(hook: Hook, forget: Callable[[], None]) -> None:
    """A script that makes a new optimizer, as for another fold or learning rate, may repeat all that it did."""
    loop_calls.NEW_OPTIMIZER.subscribe(hook, lambda _: forget())


def _note_trained(module: Any) -> None:
    # Evaluation often calls the model without its wrappers.
    while module is not None:
        _trained[id(module)] = module
        if module.training:
            _trained_in_train_mode.add(id(module))
        module = module._modules.get("module", module._modules.get("_orig_mod"))


def _on_call(call: module_calls.Call) -> None:
    module = call.module
    if not torch.is_grad_enabled() or (not module.training and id(module) in _trained_in_train_mode):
        if EVALUATION.listeners:
            EVALUATION.publish(Pass(call))
    elif TRAINING.listeners:
        _on_training(Pass(call))
    elif not EVALUATION.listeners:
        module_calls.ENTERED.unsubscribe(_on_call)


def _on_training(each: Pass) -> None:
    if not is_trained(each.module):
        if not any(parameter.requires_grad for parameter in torch.nn.Module.parameters(each.module)):
            return
        _note_trained(each.module)
    _allowance.passes -= 1
    would_wait = tracker.updates >= EARLY_UPDATES and any(tensor.is_cuda for tensor in each.inputs)
    if would_wait or tracker.updates >= _MAX_UPDATES or min(_allowance.passes, _allowance.bytes) < 0:
        TRAINING.listeners = ()
        while _on_close:
            hook, listener = _on_close.pop()
            hook.run(listener)
    elif each.inputs:
        TRAINING.publish(each)


def attach() -> None:
    module_calls.ENTERED.subscribe(HOOK, _on_call)
