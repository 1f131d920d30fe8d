"""What a checkpoint holds, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, field

from farm.artifacts.tensors import Tensor


@dataclass
class Contents:
    weights: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer's state and further models: they must be finite, and no converter need keep them."""
    step: int | None = None
    opaque: bool = False
    """All its files are there, but its tensors cannot be read."""
