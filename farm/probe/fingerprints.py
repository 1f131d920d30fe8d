"""Summarises the training state at the step where a run is resumed, in both the original and the resumed run."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from . import tensors
from .hooks import Hook, failure_listeners, send
from .models import Model, world_size
from .parameters import state_of
from .stage import STAGE

HOOK = Hook("fingerprints", "fingerprints")


class Fingerprints:
    def __init__(self) -> None:
        self._origin: int = STAGE["from_step"] or 0
        self._steps = {*STAGE["resumed_at"], STAGE["from_step"]}
        self._inputs: Any = None
        self._forward_hook: Any = None
        self._watches_inputs = True
        failure_listeners.append(lambda: None if HOOK.on else self.ignore_inputs())
        HOOK.run(self.after_update, 0)

    def after_update(self, update: int) -> None:
        if self._origin + update in self._steps and self._watches_inputs and self._forward_hook is None:
            self._inputs = None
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
        if first is not None and torch.is_grad_enabled() and self._forward_hook is not None:
            self._unhook()
            self._inputs = tensors.checksum(first)

    def before_update(self, done: int, model: Model, optimizers: list[Any], lr: float | None) -> None:
        """`lr` is None when training has ended, so that what the next update would have used is unknown."""
        if self._origin + done not in self._steps:
            return
        self._unhook()
        state: dict[str, float] = {}
        for name, value in state_of(optimizers):
            if torch.is_tensor(value) or isinstance(value, (int, float)):
                size = tensors.local(value).abs().sum(dtype=torch.float32) if torch.is_tensor(value) else value
                state[str(name)] = state.get(str(name), 0.0) + float(size)
        generators = {"torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            generators["torch.cuda"] = torch.cuda.get_rng_state()
        send(
            "Fingerprint",
            step=self._origin + done,
            world=world_size(),
            weights=sum(int(tensors.checksum(each)) for each in model.trainable.values()),
            optimizer=state,
            rng={name: zlib.crc32(bytes(bits.tolist())) for name, bits in generators.items() if lr is not None},
            inputs=None if self._inputs is None or lr is None else int(self._inputs),
            lr=lr,
        )
