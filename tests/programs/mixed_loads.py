"""Loads state dicts that hold more than one module's weights. Each case reports under a rank of its own."""

import os

import torch
from torch import nn

first, second, other = (nn.ModuleDict({name: nn.Linear(2, 2)}) for name in ("first", "second", "other"))
rest = {"optimizer": torch.optim.SGD(first.parameters()), "train_state": {"step": 5}}
whole = first.state_dict() | second.state_dict() | rest
CASES = [
    [(first, first.state_dict() | rest)],
    [(first, whole), (second, whole)],
    [(first, whole)],
    [(first, whole | other.state_dict()), (second, whole | other.state_dict())],
    [(first, {"model": first.state_dict()} | rest)],
]
for rank, loads in enumerate(CASES):
    os.environ["RANK"] = str(rank)
    for module, state in loads:
        module.load_state_dict(state, strict=False)
