"""Notices an epoch's last micro-batches being cleared, because they were too few for an update."""

from __future__ import annotations

from typing import Any

from .. import loader_calls, loop_calls, module_calls, sources, tensors, transfers
from ..hooks import Hook, send
from ..training import tracker
from ._epochs import epochs
from ._optimizers import spread

_HOOK = Hook("epoch tails", "loop")
# A smaller loss of data is like that of a loader's `drop_last`.
_SHARE, _MAX_LOOKS = 0.02, 8


class _TailWatch:
    def __init__(self) -> None:
        self._looks, self._line = 0, ""

    def on_epoch(self, _: Any) -> None:
        model, updates = tracker.model, epochs.updates
        if model is None or model.sharded or model.managed or not updates or not updates % 1:
            return
        if _SHARE * updates * epochs.passes <= tracker.backwards < epochs.passes and self._looks < _MAX_LOOKS:
            self._looks += 1
            self._line = sources.user_line()
            loop_calls.BACKWARD.subscribe(_HOOK, self._before_backward)

    def _before_backward(self, *_: Any) -> None:
        loop_calls.BACKWARD.unsubscribe(self._before_backward)
        if not tracker.backwards or tracker.model is None or not module_calls.is_plain_call():
            return
        fields = {"update": tracker.updates + 1, "count": tracker.backwards, "source": self._line}
        gradients = [each.grad for each in tracker.model.trainable.values() if each.grad is not None]

        def deliver(sizes: list[float]) -> None:
            if not any(sizes):
                send("Misstep", kind="epoch-tail", **fields)

        transfers.read_later(_HOOK, [tensors.max_abs(each) for each in spread(gradients, 16)], deliver)


def attach() -> None:
    loader_calls.EPOCH.subscribe(_HOOK, _TailWatch().on_epoch)
