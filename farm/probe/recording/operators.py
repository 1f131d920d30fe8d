"""Reads from autograd's graph which operators each module's own code ran."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from typing import Any

import torch

_MAX_NODES = 50_000
# These only rearrange values, and come and go with any refactoring.
_UNTELLING = re.compile(r"AccumulateGrad|View|UnsafeView|Reshape\w*|Clone|Alias|Expand|Squeeze|Unsqueeze|T|ToCopy")
_SUFFIX = re.compile(r"Backward\d*$")


class OperatorOwners:
    """Autograd numbers its nodes as it makes them, so the numbers tell which call was running."""

    def __init__(self) -> None:
        self._starts: list[int] = [0]
        self._owners: list[Any] = [None]

    def hand_over(self, owner: Any) -> None:
        """The operators from now on are this owner's. None is the script itself."""
        self._starts.append(torch._C._autograd._get_sequence_nr())
        self._owners.append(owner)

    def count(self, roots: Any) -> list[tuple[Any, dict[str, int]]]:
        roots = roots if isinstance(roots, (list, tuple)) else [roots]
        waiting = [getattr(root, "grad_fn", None) for root in roots]
        seen: set[Any] = set()
        counts: dict[int, tuple[Any, Counter[str]]] = {}
        while waiting and len(seen) < _MAX_NODES:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if not _UNTELLING.fullmatch(name := _SUFFIX.sub("", type(node).__name__)):
                # A custom function's node is numbered in the same way, but does not always say so.
                number = node._sequence_nr() if hasattr(node, "_sequence_nr") else 0
                owner = self._owners[bisect.bisect_right(self._starts, number) - 1]
                counts.setdefault(id(owner), (owner, Counter()))[1][name] += 1
        return [(owner, dict(counted)) for owner, counted in counts.values()]
