"""Tells a model's training passes from its other passes."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import loop_calls, module_calls
from ...hooks import Hook
from ...topics import Topic
from ...training import tracker
from . import hashes
from .reading import EARLY_UPDATES, reading

HOOK = Hook("model inputs", "batches")
TRAINING = Topic()
"""`(pass)`, before a trainable model runs with gradients on, in the updates whose inputs are read."""
EVALUATION = Topic()
"""`(pass)`, before a module runs with gradients off, or in eval mode after it has trained in train mode."""
NOT_FEATURES = re.compile("label|target|mask|position")


class Pass:
    def __init__(self, call: module_calls.Call) -> None:
        self.module, self.call = call.module, call

    @functools.cached_property
    def named(self) -> list[tuple[str, Any]]:
        return [each for each in hashes.tensors_in((self.call.args, self.call.kwargs)) if each[1].grad_fn is None]

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """The tensors that it is given, other than the outputs of earlier modules."""
        return [tensor for _, tensor in self.named]

    @functools.cached_property
    def features(self) -> list[Any]:
        """The inputs that make up its samples. Empty if they are single numbers or the nodes of a graph."""
        found = [tensor for name, tensor in self.named if tensor.ndim and not NOT_FEATURES.search(name)]
        if not found or found[0].ndim < 2 or any(_is_graph(each, len(found[0])) for each in found[1:]):
            return []
        return [each for each in found if len(each) == len(found[0])]

    @functools.cached_property
    def excerpts(self) -> dict[int, tuple[bytes, int]]:
        """For the id of each input, the bytes of its excerpt and the number of samples in them."""
        rows = {id(each): hashes.excerpt(each) for each in self.inputs}
        return {key: (hashes.bytes_of(each), len(each)) for key, each in rows.items()}

    @property
    def checksum(self) -> int:
        """A hash of the first input."""
        return hash(self.excerpts[id(self.inputs[0])])

    @functools.cached_property
    def samples(self) -> list[int]:
        """A hash of each sample."""
        return hashes.sample_hashes([self.excerpts[id(each)] for each in self.features])


def _is_graph(tensor: Any, nodes: int) -> bool:
    is_edge_list = tensor.ndim == 2 and len(tensor) == 2 != nodes and not tensor.is_floating_point()
    return is_edge_list or bool(tensor.shape == (nodes, nodes))


_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_trained_in_train_mode: set[int] = set()


def is_trained(module: Any) -> bool:
    return id(module) in _trained


def on_fresh_start(hook: Hook, forget: Callable[[], None]) -> None:
    """A script that makes a new optimizer, as for another fold or learning rate, may repeat all that it did."""
    loop_calls.NEW_OPTIMIZER.subscribe(hook, lambda _: forget())


def _note_trained(module: Any) -> None:
    # Evaluation often calls the model without its wrappers.
    while module is not None:
        _trained[id(module)] = module
        module_calls.state.outermost_classes.add(type(module))
        if module.training:
            _trained_in_train_mode.add(id(module))
        module = module._modules.get("module", module._modules.get("_orig_mod"))


def _on_call(call: module_calls.Call) -> None:
    module = call.module
    if not torch.is_grad_enabled() or (not module.training and id(module) in _trained_in_train_mode):
        if id(module) in _trained:
            reading.resume("evaluation")
        if EVALUATION.listeners:
            EVALUATION.publish(Pass(call))
        return
    if reading.is_skimming and not reading.is_on:
        reading.skim(module, call.args[0] if call.args else next(iter(call.kwargs.values()), None))
    if reading.is_on:
        _on_training(Pass(call))


def _on_training(each: Pass) -> None:
    if not is_trained(each.module):
        if not any(parameter.requires_grad for parameter in torch.nn.Module.parameters(each.module)):
            return
        _note_trained(each.module)
    would_wait = tracker.updates >= EARLY_UPDATES and any(tensor.is_cuda for tensor in each.inputs)
    if each.inputs and not would_wait:
        TRAINING.publish(each)
        first = each.inputs[0]
        is_alone = len(each.features) == 1 and each.features[0] is first and not first.requires_grad
        reading.note_pass(each.module, first, is_alone and len(each.excerpts[id(first)][0]) == first.nbytes)


def attach() -> None:
    module_calls.ENTERED.subscribe(HOOK, _on_call)
