"""Reads from autograd's graph which parameters feed which, to tell experts from a stack of layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

_PRODUCTS = ("MulBackward", "BmmBackward", "MmBackward")


class Dataflow:
    """One forward pass. Parameters are given by their ids, and sets of them are kept as the bits of an integer."""

    def __init__(self, roots: Any) -> None:
        self._bits: dict[int, int] = {}
        self._inputs: dict[int, int] = {}
        """For each parameter, those that come before its first use."""
        self._products: set[tuple[int, int]] = set()
        """For each product of two activations, the parameters that each was computed from."""
        roots = roots if isinstance(roots, (list, tuple)) else [roots]
        pending = [each.grad_fn for each in roots if torch.is_tensor(each) and each.grad_fn is not None]
        sources: dict[Any, int] = {}
        # These nodes are a parameter, or only its transpose or its cast.
        parameters: dict[Any, int] = {}
        while pending:
            node = pending.pop()
            if node in sources:
                continue
            inputs = [each for each, _ in node.next_functions if each is not None]
            if unseen := [each for each in inputs if each not in sources]:
                pending += [node, *unseen]
            elif hasattr(node, "variable"):
                key = parameters[node] = id(node.variable)
                sources[node] = self._bits.setdefault(key, 1 << len(self._bits))
            elif len(node.next_functions) == 1 and inputs and inputs[0] in parameters:
                parameters[node], sources[node] = parameters[inputs[0]], sources[inputs[0]]
            else:
                activations = [sources[each] for each in inputs if each not in parameters]
                before = sources[node] = _union(activations)
                for each in inputs:
                    if each in parameters:
                        self._inputs[parameters[each]] = self._inputs.get(parameters[each], before) & before
                        sources[node] |= sources[each]
                if len(activations) == 2 and type(node).__name__.startswith(_PRODUCTS):
                    self._products.add((activations[0], activations[1]))

    def _set(self, keys: Iterable[int]) -> int:
        return _union(self._bits.get(key, 0) for key in keys)

    def are_stacked(self, members: list[set[int]]) -> bool | None:
        """True if one member feeds all the others. None if this pass used fewer than two."""
        used = [keys for keys in members if not keys.isdisjoint(self._inputs)]
        everyone = _union(map(self._set, used))
        inputs = [_union(self._inputs.get(key, 0) for key in keys) & ~self._set(keys) for keys in used]
        return sum(not each & everyone for each in inputs) == 1 if len(used) > 1 else None

    def feeds(self, earlier: Iterable[int], later: Iterable[int]) -> bool:
        """True if some of the later parameters are applied only to what was computed from the earlier ones."""
        return bool(self._set(earlier) & _union(self._inputs.get(key, 0) for key in later))

    def weighs(self, router: int, members: list[set[int]]) -> bool:
        """True if a member's output is multiplied by the router's, and neither was computed from the other."""
        scores, experts = self._set([router]), _union(map(self._set, members))
        return any(
            one & scores and not one & experts and other & experts and not other & scores
            for pair in self._products
            for one, other in (pair, pair[::-1])
        )


def _union(sets: Iterable[int]) -> int:
    union = 0
    for each in sets:
        union |= each
    return union
