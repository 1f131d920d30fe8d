"""Looks among the script's variables for what keeps old autograd graphs alive."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from .. import sources
from .summaries import tensors_in

_MAX_NAMES, _MANY_GRAPHS = 50, 8


def kept_graphs() -> dict[str, int]:
    """The script's lists and running sums of tensors that still have their graph, each with how many it holds."""
    found = {}
    for name, value in sources.user_variables().items():
        if issubclass(type(value), torch.Tensor):
            count = _terms(value.grad_fn)
        elif type(value) in (list, deque, dict) and len(value) >= _MANY_GRAPHS:
            items = list(value.values() if type(value) is dict else value)
            count = len(items) * all(_has_graph(each) for each in items[-_MANY_GRAPHS:])
        else:
            continue
        if count >= _MANY_GRAPHS:
            found[name] = count
    return dict(list(found.items())[:_MAX_NAMES])


def _has_graph(value: Any) -> bool:
    return any(tensor.grad_fn is not None for _, tensor in tensors_in(value))


def _terms(node: Any) -> int:
    """How often `total += loss` has been done to a tensor."""
    count = 0
    while node is not None and type(node).__name__.startswith("AddBackward"):
        node, count = node.next_functions[0][0], count + 1
    return count
