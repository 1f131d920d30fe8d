"""The state at the step where a run is resumed, taken in the original and in the resumed run."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from . import tensors
from .guard import safely, send
from .stage import STAGE


class Fingerprints:
    def __init__(self) -> None:
        self._origin: int = STAGE["from_step"] or 0
        self._steps = {*STAGE["resumed_at"], STAGE["from_step"]}
        self._inputs: Any = None
        self._hook: Any = None
        self._compiled = False
        self.after_update(0)

    def after_update(self, update: int) -> None:
        if self._origin + update in self._steps and not self._compiled and self._hook is None:
            self._inputs = None
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def note_compile(self) -> None:
        """A global hook would make a compiled model compile again, so its inputs go unseen."""
        self._compiled = True
        self._unhook()

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _on_forward(self, module: Any, inputs: tuple[Any, ...]) -> None:
        first = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if first is not None and torch.is_grad_enabled() and self._hook is not None:
            self._unhook()
            self._inputs = safely(tensors.checksum, first)

    def before_update(
        self, done: int, parameters: Iterable[Any], optimizers: Iterable[Any], lr: float | None, world: int
    ) -> None:
        """With no `lr`, training has ended, and what the next update would have used is unknown."""
        if self._origin + done not in self._steps:
            return
        self._unhook()
        state: dict[str, float] = {}
        for entry in (entry for optimizer in optimizers for entry in optimizer.state.values()):
            for name, value in entry.items() if isinstance(entry, dict) else ():
                if torch.is_tensor(value) or isinstance(value, (int, float)):
                    size = tensors.local(value).abs().sum(dtype=torch.float32) if torch.is_tensor(value) else value
                    state[str(name)] = state.get(str(name), 0.0) + float(size)
        generators = {"torch": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            generators["torch.cuda"] = torch.cuda.get_rng_state()
        send(
            "Fingerprint",
            step=self._origin + done,
            world=world,
            weights=sum(int(tensors.checksum(each)) for each in parameters),
            optimizer=state,
            rng={name: zlib.crc32(bytes(bits.tolist())) for name, bits in generators.items() if lr is not None},
            inputs=None if self._inputs is None or lr is None else int(self._inputs),
            lr=lr,
        )
