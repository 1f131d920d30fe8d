"""Finds a loss that pairs every prediction with every target, because their shapes differ by a dimension of 1."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch

from ... import functional_calls, loop_calls, module_calls, sources
from ...hooks import Hook, send
from ...training import tracker
from . import hashes

HOOK = Hook("loss shapes", "batches")
_END = Hook("end of loss shapes", "batches")
_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")
_UPDATES, _MAX_BACKWARDS, _MAX_CALLS, _MAX_NODES = 3, 16, 512, 64
_REDUCTIONS = ("MeanBackward0", "SumBackward0")
_ELEMENTWISE = ("PowBackward0", "AbsBackward0", "NegBackward0", "MulBackward0", "MulBackward1")


def _crosses(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape that two shapes broadcast to, if they hold the same values and it holds more."""
    if len(one) == len(other) or [size for size in one if size != 1] != [size for size in other if size != 1]:
        return None
    rank = max(len(one), len(other))
    both = tuple(map(max, (1,) * (rank - len(one)) + one, (1,) * (rank - len(other)) + other))
    return both if math.prod(both) > math.prod(one) else None


def _shape(node: Any, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def _find_in_graph(root: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Finds the mean of a square table that was made from one column of predictions and a constant."""
    queue = deque([(root, False)])
    for _ in range(_MAX_NODES):
        if not queue:
            break
        node, is_reduced = queue.popleft()
        name = type(node).__name__
        inputs = [(each, output) for each, output in node.next_functions if each is not None]
        if is_reduced and name in ("SubBackward0", "MulBackward0") and len(inputs) == 1:
            table, column = _shape(node), _shape(*inputs[0])
            if len(table) == 2 and table[0] == table[1] > 1 and column in (table[:1], (table[0], 1)):
                # A parameter that is compared with each row of a batch only looks like this if the batch is square.
                return None if hasattr(inputs[0][0], "variable") else (column, table)
        if name in _REDUCTIONS or (is_reduced and name in _ELEMENTWISE):
            queue += [(each, True) for each, _ in inputs]
        elif not is_reduced and hasattr(node, "_input_metadata") and math.prod(_shape(node)) == 1:
            queue += [(each, False) for each, _ in inputs]
    return None


class _Broadcasts:
    def __init__(self) -> None:
        self._backwards = self._calls = 0

    def on_call(self, _: module_calls.Call) -> None:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            self.stop()
        elif torch.is_grad_enabled():
            functional_calls.listen(HOOK, self.on_functional)

    def on_functional(self, name: str, arguments: dict[str, Any]) -> None:
        if name not in _LOSSES or arguments["reduction"] == "none" or arguments.get("reduce") is False:
            return
        pair = arguments["input"], arguments["target"]
        if not all(map(hashes.is_readable, pair)) or not any(each.requires_grad for each in pair):
            return
        table = _crosses(*(tuple(each.shape) for each in pair))
        # Targets that are all alike, as a GAN's are, give the same mean either way.
        if table and not any(bool((each == each.flatten()[0]).all()) for each in pair if not each.requires_grad):
            self._send(function=name, predictions=pair[0].shape, targets=pair[1].shape, table=table)

    def on_backward(self, roots: Any, _: Any) -> None:
        self._backwards += 1
        root = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
        if tracker.updates >= _UPDATES or self._backwards > _MAX_BACKWARDS:
            self.stop()
        elif hashes.is_readable(root) and root.grad_fn is not None and (found := _find_in_graph(root.grad_fn)):
            column, table = found
            self._send(predictions=column, targets=table[:1] if len(column) == 2 else (*column, 1), table=table)

    def _send(self, **fields: Any) -> None:
        send("LossBroadcast", update=tracker.updates + 1, source=sources.user_line(), **fields)
        self.stop()

    def stop(self) -> None:
        functional_calls.stop_listening(self.on_functional)
        module_calls.ENTERED.unsubscribe(self.on_call)
        loop_calls.BACKWARD.unsubscribe(self.on_backward)

    def stop_if_failed(self, _: Any) -> None:
        if not HOOK.on or tracker.updates >= _UPDATES:
            self.stop()
            loop_calls.STEP_DONE.unsubscribe(self.stop_if_failed)


def attach() -> None:
    broadcasts = _Broadcasts()
    module_calls.ENTERED.subscribe(HOOK, broadcasts.on_call)
    loop_calls.BACKWARD.subscribe(HOOK, broadcasts.on_backward)
    loop_calls.STEP_DONE.subscribe(_END, broadcasts.stop_if_failed)
