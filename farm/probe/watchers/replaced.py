"""Notices parameters that are put into the model after training has begun, and that no optimizer is given."""

from __future__ import annotations

from typing import Any

import torch

from .. import loop_calls, models, sources
from ..hooks import Hook, send
from ..training import Update, tracker
from ._optimizers import origins, parameters_of

_HOOK = Hook("replaced parameters", "midway")
# A codebook that is kept by moving averages may be assigned anew at every step, and never lasts this long.
_UPDATES, _MAX_LOOKS = 3, 32


class _ReplacementWatch:
    def __init__(self) -> None:
        self._modules: set[int] | None = None
        self._line = ""
        self._since = self._looks = 0

    def note_assignment(self, module: Any) -> None:
        model = tracker.model
        if model is None or model.sharded or model.managed or self._looks >= _MAX_LOOKS:
            return
        if self._modules is None:
            self._modules = {id(each) for root in _roots() for each in root.modules()}
        if id(module) in self._modules:
            self._line, self._since = sources.user_line(), tracker.updates + 1
            loop_calls.STEP.subscribe(_HOOK, self._before_step)

    def _before_step(self, update: Update) -> None:
        if not update.leads or tracker.updates + 2 - self._since < _UPDATES or tracker.model is None:
            return
        loop_calls.STEP.unsubscribe(self._before_step)
        self._looks, self._modules = self._looks + 1, None
        held, first = {id(each) for optimizer in origins for each in parameters_of(optimizer)}, tracker.model.named
        known = held | set(map(id, first.values()))
        named = models.named_parameters(_roots()).items()
        new = [name for name, each in named if id(each) not in known and each.requires_grad and each.grad is not None]
        replaced = [name for name in new if id(first.get(name)) in held]
        if new:
            reason, fields = "replaced" if replaced else "added", {"since": self._since, "source": self._line}
            send("StoppedTraining", update=tracker.updates + 1, reason=reason, names=replaced or new, **fields)


def _roots() -> list[Any]:
    return [root for each in (tracker.model.roots if tracker.model else ()) if (root := each()) is not None]


def attach() -> None:
    watch = _ReplacementWatch()

    def on_assignment(module: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            _HOOK.run(watch.note_assignment, module)

    torch.nn.modules.module.register_module_parameter_registration_hook(on_assignment)
    torch.nn.modules.module.register_module_module_registration_hook(on_assignment)
