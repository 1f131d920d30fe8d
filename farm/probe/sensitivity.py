"""Finds outputs that depend on later positions, however the model mixes them, from the graph of one real pass.

The nodes of autograd's graph are called directly and not through its engine. So no hook runs, no saved tensor is
freed, and no parameter gets a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

_MAX_NODES, _LEAKING_ROWS = 50_000, 0.4
# Dependence is measured against that on earlier positions. Terms that cancel leave this much after rounding.
_EXACT, _ROUNDED = 1e-4, 5e-2


def find_leak(logits: Any, target: Any, counted: Any, time_first: bool, lookup: int) -> int | None:
    """The sequence number of the last operation that brings in later positions. -1 if none does, None if not known.

    `lookup` is the sequence number of the tokens' embedding, and `counted` is a table of samples by positions.
    """
    # A node also computes its weights' gradients, for which a GPU may have no room.
    nodes = _nodes_between(logits.grad_fn, lookup) if type(logits) is torch.Tensor and logits.is_cpu else []
    if not nodes or not all(map(_is_plain, nodes)):
        return None
    # Each sample is asked about another position, since a model may leak only within blocks, or across samples.
    rows, ranks, totals = len(counted), counted.cumsum(1), counted.sum(1, keepdim=True)
    wanted = (totals * torch.linspace(0.4, 0.9, rows)[:, None]).ceil()
    asked = torch.nn.functional.pad(counted & (ranks == wanted), (0, 1))
    later = asked.cumsum(1) > asked
    picked = asked[:, : target.numel() // rows]
    picked = (picked.T if time_first else picked).reshape(target.shape).unsqueeze(1)
    dtypes = {each.dtype for node in nodes for each in node._input_metadata}
    is_exact = dtypes.isdisjoint((torch.float16, torch.bfloat16))

    def gradients() -> Iterator[tuple[Any, Any]]:
        seed = torch.zeros_like(logits).scatter_(1, target.unsqueeze(1) * picked, picked.to(logits.dtype))
        return _backward(nodes, {nodes[0]: {logits.output_nr: seed}})

    def leaks(gradient: Any) -> bool:
        if gradient.dim() != 3 or gradient.shape[:2] != (later.T if time_first else later).shape:
            return False
        sizes = (gradient.transpose(0, 1) if time_first else gradient).float().square().sum(2)
        leaking = (sizes * later).sum(1) > (_EXACT if is_exact else _ROUNDED) ** 2 * sizes.sum(1)
        return int(leaking.sum()) >= _LEAKING_ROWS * int(asked.sum())

    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            if not any(node is nodes[-1] and leaks(gradient) for node, gradient in gradients()):
                return -1
            return int(next(node for node, gradient in gradients() if leaks(gradient))._sequence_nr())
    except RuntimeError:
        # The memory has run out, or the job's own backward pass is about to fail in the same way.
        return None


def _nodes_between(root: Any, lookup: int) -> list[Any]:
    """The nodes on the paths from the root to the embedding, latest first. Empty if the embedding does not train."""
    seen, pending = {root}, [root]
    while pending and len(seen) < _MAX_NODES:
        new = {each for each, _ in pending.pop().next_functions if each is not None} - seen
        seen |= new
        pending += new
    reaching: dict[Any, None] = {}
    for node in () if pending else sorted(seen, key=lambda each: each._sequence_nr()):
        is_lookup = node._sequence_nr() == lookup and type(node).__name__ == "EmbeddingBackward0"
        if is_lookup or any(each in reaching for each, _ in node.next_functions):
            reaching[node] = None
    return list(reaching)[::-1] if root in reaching else []


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _is_plain(node: Any) -> bool:
    """False for what could run the job's code, as a custom function or checkpointing does, and for batch norm."""
    name = type(node).__name__
    if not (hasattr(torch._C._functions, name) and hasattr(node, "_input_metadata")) or "BatchNorm" in name:
        return False
    saved = (getattr(node, each) for each in _saved_names(node.__class__))
    tensors = (each for value in saved for each in (value if isinstance(value, tuple) else [value]))
    return all(getattr(each, "unpack_hook", True) is None for each in tensors)


def _backward(nodes: list[Any], waiting: dict[Any, dict[int, Any]]) -> Iterator[tuple[Any, Any]]:
    """Yields each gradient with the node that it comes from. The last node yields the one that it is given."""
    wanted = set(nodes)
    for node in nodes[:-1]:
        given = waiting.pop(node, {})
        results: Any = node(*map(given.get, range(len(node._input_metadata)))) if given else ()
        for (receiver, slot), gradient in zip(node.next_functions, results if type(results) is tuple else [results]):
            if gradient is not None and receiver in wanted:
                # The engine would undo broadcasting and type promotion in the same way.
                expected = receiver._input_metadata[slot]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                slots = waiting.setdefault(receiver, {})
                slots[slot] = slots[slot] + gradient if slot in slots else gradient
                yield node, gradient
    for gradient in waiting.pop(nodes[-1], {}).values():
        yield nodes[-1], gradient
