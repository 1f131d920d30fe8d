"""Summarises the training state wherever a run may be resumed, and where the resumed run begins.

A run can only be resumed where it saved, and saving waits for the device anyway. So the original is summarised after
each save, whatever the script calls that step, and an ordinary update costs nothing.
"""

from __future__ import annotations

import random
import sys
import time
import zlib
from typing import Any

import torch

from . import held_state, module_calls, tensors
from .hooks import Hook, failure_listeners, send
from .models import Model, world_size
from .parameters import state_of
from .stage import STAGE

HOOK = Hook("fingerprints", "fingerprints")
_HELD = Hook("held state", "held_state")

# After its first saves, a script that saves very often is summarised only within this share of its time.
_FIRST_SAVES, _TIME_SHARE, _MAX_SAVES = 32, 0.005, 200
# Past these limits, the held state is summarised once for each save and not three times.
_FIRST_HELD_SAVES, _HELD_TIME_SHARE = 8, 0.05
_MAX_LABELS, _MAX_LOADS = 64, 16


class Fingerprints:
    def __init__(self) -> None:
        self.adaptive_lr = False
        self._origin: int = STAGE["from_step"] or 0
        self._is_resumed: bool = STAGE["is_resumed"]
        # These serve a script that saves in a way that the probe does not see, and may count from 0.
        self._steps = {step + offset for step in STAGE["resumed_at"] for offset in (-1, 0, 1)}
        self._steps |= {self._origin} if STAGE["resumes"] else set()
        self._saved_at: int | None = None
        self._labels: list[int] = []
        self._saves = self._backwards = 0
        self._began, self._seconds = time.monotonic(), 0.0
        self._inputs: Any = None
        self._forward_hook: Any = None
        self._watches_inputs = True
        self._held: dict[str, dict[str, Any]] = {}
        self._trained: set[int] = set()
        self._loads = 0
        if STAGE["resumes"]:
            _HELD.after(torch, "nn.Module.load_state_dict", self._on_load)
        failure_listeners.append(lambda: None if HOOK.on else self.ignore_inputs())
        HOOK.run(self.after_update, 0, 0)

    def note_save(self, done: int, labels: list[int]) -> None:
        affordable = self._saves < _FIRST_SAVES or self._seconds < _TIME_SHARE * (time.monotonic() - self._began)
        if self._saved_at == done:
            self._labels = (self._labels + labels)[:_MAX_LABELS]
        elif self._is_resumed and ((affordable and self._saves < _MAX_SAVES) or self._origin + done in self._steps):
            self._saved_at, self._labels = done, labels
            self._saves += 1
            self._watch_inputs()
            _HELD.run(self._digest_held, "save")

    def after_update(self, update: int, backwards: int) -> None:
        self._backwards += backwards
        if self._origin + update in self._steps:
            self._watch_inputs()

    def _digest_held(self, moment: str) -> None:
        began = time.monotonic()
        is_costly = self._saves > _FIRST_HELD_SAVES and self._seconds > _HELD_TIME_SHARE * (began - self._began)
        if is_costly and moment != "step":
            return
        for name, piece in held_state.find(self._trained).items():
            entry = self._held.setdefault(name, {"digests": {}})
            entry["kind"], entry["digests"][moment] = piece.kind, piece.digest()
        self._seconds += time.monotonic() - began

    def _on_load(self, *_: Any, **__: Any) -> None:
        self._loads += 1
        if self._loads <= _MAX_LOADS and not self._trained:
            self._digest_held("load")
            # A trial pass may have come before the load.
            module_calls.ENTERED.subscribe(_HELD, self._on_call)

    def _on_call(self, _: Any) -> None:
        """Buffers move in the next pass, and with another batch they would move to other values."""
        module_calls.ENTERED.unsubscribe(self._on_call)
        self._digest_held("call")

    def _watch_inputs(self) -> None:
        module_calls.ENTERED.subscribe(_HELD, self._on_call)
        if self._watches_inputs and self._forward_hook is None and self._inputs is None:
            register = torch.nn.modules.module.register_module_forward_pre_hook
            self._forward_hook = register(lambda _, inputs: HOOK.run(self._on_forward, inputs))

    def ignore_inputs(self) -> None:
        """Gives up the global forward hook, which would make a compiled model compile again."""
        self._watches_inputs = False
        self._unhook()

    def _unhook(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _on_forward(self, inputs: tuple[Any, ...]) -> None:
        first = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if first is not None and torch.is_grad_enabled() and self._forward_hook and module_calls.is_plain_call():
            self._unhook()
            self._inputs = tensors.checksum(first)

    def before_update(self, done: int, model: Model, optimizers: list[Any], lr: float | None) -> None:
        """`lr` is None when training has ended, so that what the next update would have used is unknown."""
        saved, is_first_or_last = self._saved_at == done, done == 0 or lr is None
        if not (saved or self._origin + done in self._steps or (self._is_resumed and is_first_or_last)):
            return
        module_calls.ENTERED.unsubscribe(self._on_call)
        held = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
        self._trained = {
            id(each) for each in (model.trainable.values() if model.managed else held) if each.requires_grad
        }
        if lr is not None:
            _HELD.run(self._digest_held, "step")
        pieces, self._held = self._held, {}
        began = time.monotonic()
        self._unhook()
        inputs, self._inputs = self._inputs, None
        state: dict[str, float] = {}
        for name, value in state_of(optimizers):
            if torch.is_tensor(value) or isinstance(value, (int, float)):
                state[str(name)] = state.get(str(name), 0.0) + _magnitude(value)
        send(
            "Fingerprint",
            step=self._origin + done,
            world=world_size(),
            weights=sum(int(tensors.checksum(each)) for each in model.trainable.values()),
            magnitude=sum(map(_magnitude, model.trainable.values())),
            summed=len(model.trainable),
            trainable=sum(each.requires_grad for each in model.named.values()),
            optimizer=state,
            rng={} if lr is None else _generator_states(),
            inputs=None if inputs is None or lr is None else int(inputs),
            lr=lr,
            adaptive_lr=self.adaptive_lr,
            backwards=self._backwards,
            labels=sorted(self._labels) if saved else None,
            held=pieces if _HELD.on else {},
        )
        self._seconds += time.monotonic() - began


def _magnitude(value: Any) -> float:
    return float(tensors.magnitude(value) if torch.is_tensor(value) else value)


def _generator_states() -> dict[str, int]:
    states = {"torch": bytes(torch.get_rng_state().tolist()), "random": repr(random.getstate()).encode()}
    if torch.cuda.is_initialized():
        states["torch.cuda"] = bytes(torch.cuda.get_rng_state().tolist())
    if numpy_random := sys.modules.get("numpy.random"):
        with sys.modules["numpy"].printoptions(threshold=sys.maxsize):
            states["numpy"] = repr(numpy_random.get_state(legacy=False)).encode()
    return {name: zlib.crc32(state) for name, state in states.items()}
