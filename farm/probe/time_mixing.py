"""Reads from one real pass which layers let a position see the next one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

# Adding a mask below this leaves a weight of nothing.
_MASKED = -50.0
_MAX_NODES, _NEAR_NODES = 50_000, 12
_PRODUCTS, _LAYERS = ("BmmBackward", "BaddbmmBackward"), ("MmBackward", "AddmmBackward", "ConvolutionBackward")


@dataclass
class Mixer:
    """A call that mixes the positions of a sequence."""

    leak: str
    """What is wrong with it if it sees the next position, as in `NextTokenPass`."""
    length: int
    sees_next: Any
    """One flag for all, or a tensor of flags whose last dimension is every position but the last."""
    order: int = 0
    module: Any = None
    source: str = ""

    def share(self, counted: Any) -> float:
        """The share of the `counted` positions, a table of samples by positions, that see the next one."""
        if not torch.is_tensor(self.sees_next):
            return float(self.sees_next)
        rows, flags = len(counted), self.sees_next.reshape(-1, self.length - 1).to(counted.device)
        flags = flags.reshape(rows, -1, self.length - 1).any(1) if len(flags) % rows == 0 else flags.all(0)
        return float((flags & counted).sum() / counted.sum())


def of_attention(arguments: dict[str, Any]) -> Mixer | None:
    query, key, mask = arguments["query"], arguments["key"], arguments["attn_mask"]
    if query.is_nested or (length := query.shape[-2]) != key.shape[-2] or length < 2:
        return None
    if arguments["is_causal"] or mask is None:
        return Mixer("no mask", length, not arguments["is_causal"])
    if type(mask) not in (torch.Tensor, torch.nn.Parameter):
        return None
    diagonal = mask.detach().expand(*mask.shape[:-2], length, length).diagonal(1, -2, -1)
    allowed = diagonal if diagonal.dtype is torch.bool else diagonal > _MASKED
    only_padding = mask.dim() > 1 and mask.shape[-2] == 1
    return Mixer("no mask" if only_padding else "wrong mask", length, allowed.expand(*query.shape[:-2], -1).clone())


def of_module(module: Any, given: Any, output: Any) -> Mixer | None:
    """A length of 0 fits any sequence."""
    if isinstance(module, (torch.nn.RNNBase, torch.nn.RNNCellBase)):
        return Mixer("bidirectional", 0, getattr(module, "bidirectional", False))
    if type(module) is torch.nn.Conv1d and module.kernel_size[0] > 1 and torch.is_tensor(output):
        # A causal convolution is given more positions than it returns, or returns more and has them cut off.
        is_centred = torch.is_tensor(given) and given.shape[-1] == output.shape[-1]
        return Mixer("convolution", output.shape[-1] if is_centred else 0, is_centred)
    return None


def of_softmaxes(output: Any, length: int) -> list[Mixer]:
    """Attention that the job writes out itself is found in autograd's graph, which keeps its weights."""
    pending = [output.grad_fn] if output.grad_fn else []
    users: dict[Any, Any] = {}
    softmaxes = []
    while pending and len(users) < _MAX_NODES:
        node = pending.pop()
        if type(node).__name__ == "SoftmaxBackward0":
            softmaxes.append(node)
        for each, _ in node.next_functions:
            if each is not None and each not in users:
                users[each] = node
                pending.append(each)
    mixers = []
    for node in softmaxes:
        # Under activation checkpointing, reading a saved tensor would run the model again.
        if getattr(node._raw_saved_result, "unpack_hook", True) is not None or not _follows_product(node):
            continue
        weights = node._saved_result.detach()
        if weights.dim() >= 3 and weights.shape[-2:] == (length, length) and type(weights) is torch.Tensor:
            # autograd stores a negative dimension as an unsigned number.
            dim = node._saved_dim - (1 << 64) * (node._saved_dim >= 1 << 63)
            sees_next = weights.diagonal(-1 if dim % weights.dim() == weights.dim() - 2 else 1, -2, -1) > 0
            is_causal = _is_renormalised(node, users)
            mixers.append(Mixer("softmax", length, False if is_causal else sees_next, node._sequence_nr()))
    return mixers


def _follows_product(node: Any) -> bool:
    """Attention scores are a product of two activations. A router's or a classifier's come from a linear layer."""
    level = [node]
    for _ in range(_NEAR_NODES):
        level = [each for parent in level for each, _ in parent.next_functions if each is not None][:_NEAR_NODES]
        if any(type(each).__name__.startswith(_PRODUCTS) for each in level):
            return True
        level = [each for each in level if not type(each).__name__.startswith(_LAYERS)]
    return False


def _is_renormalised(node: Any, users: dict[Any, Any]) -> bool:
    """Masking the weights after the softmax is causal if they are then divided by their sum."""
    for _ in range(_NEAR_NODES):
        node = users.get(node)
        if node is None or type(node).__name__.startswith(_PRODUCTS):
            break
        if type(node).__name__.startswith("DivBackward"):
            return True
    return False
