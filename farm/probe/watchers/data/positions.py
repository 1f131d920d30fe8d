"""Reads from autograd's graph which input position each logit belongs to.

Only the graph's shape and its saved integers are read. Unpacking a saved tensor could run a checkpointed block again.
"""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any

# These operations leave each position's values at that position.
_KEEPS_POSITIONS = re.compile(
    r"(View|UnsafeView|ReshapeAlias|Alias|Clone|ToCopy|Transpose|Permute|T|Squeeze|Unsqueeze|Add|Sub|Mul|Div|Addmm|Mm"
    r"|Linear|NativeLayerNorm|FusedRmsNorm|NativeDropout|Gelu|Relu|LeakyRelu|Silu|Tanh|Sigmoid|Log|LogSoftmax|Softmax"
    r"|Slice|Cat)Backward\d*"
)
_MAX_NODES = 20000


@dataclass
class Origin:
    start: int | None = None
    """The position, in the model's own sequence, of the first logit. None if the graph does not show it."""
    length: int = 0
    """The length of that sequence."""
    tables: set[int] = field(default_factory=set)
    """The ids of the embedding tables whose rows reach the logits at the same position."""


def trace(logits: Any, length: int, recurrent: dict[Any, Any]) -> Origin:
    """`length` is the number of logits in a row. `recurrent` maps the node of each RNN's output to its input's."""
    origin = Origin(0, length)
    queue = deque([(logits.grad_fn, 0, length)])
    seen: set[Any] = set()
    while queue and len(seen) < _MAX_NODES:
        node, start, size = queue.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = type(node).__name__
        if name == "EmbeddingBackward0":
            origin.tables.add(id(getattr(node.next_functions[0][0], "variable", None)))
        elif node in recurrent:
            queue.append((recurrent[node], start, size))
        elif name.startswith(("IndexBackward", "IndexSelectBackward", "GatherBackward")) and not origin.tables:
            origin.start = None if len(seen) < 8 else origin.start
        elif _KEEPS_POSITIONS.fullmatch(name):
            if name == "SliceBackward0":
                whole = node._saved_self_sym_sizes[_signed(node._saved_dim)]
                kept = range(whole)[_signed(node._saved_start) : _signed(node._saved_end) : node._saved_step]
                if len(kept) == size < whole:
                    start, size = start + kept.start, whole
                    if size > origin.length and origin.start is not None:
                        origin.start, origin.length = start, size
                elif len(kept) < whole:
                    continue
            queue += [(each, start, size) for each, _ in node.next_functions]
    return origin


def _signed(number: int | None) -> Any:
    """Autograd gives back a negative integer as an unsigned one."""
    return number - (1 << 64) if number is not None and number >= 1 << 63 else number
