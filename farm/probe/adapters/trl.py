"""Sees that one of TRL's trainers for reinforcement learning is in use, before it has logged a reward."""

import functools
from typing import Any

from ..hooks import Hook, send
from ..imports import when_imported

_INIT = Hook("TRL trainer")
_TRAINERS = {
    "trl.trainer.grpo_trainer": "GRPOTrainer",
    "trl.trainer.rloo_trainer": "RLOOTrainer",
    "trl.trainer.ppo_trainer": "PPOTrainer",
    "trl.experimental.ppo.ppo_trainer": "PPOTrainer",
}


def _watch(name: str, module: Any) -> None:
    _INIT.after(module, f"{name}.__init__", lambda *_, **__: send("RlTrainer", name=f"TRL's {name}"))


def attach(_: Any) -> None:
    for path, name in _TRAINERS.items():
        when_imported(path, functools.partial(_watch, name))
