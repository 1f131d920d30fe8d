"""What a checkpoint holds, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass, field

from farm.artifacts.tensors import Tensor


@dataclass
class Contents:
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    step: int | None = None
    opaque: bool = False
    """All its files are there, but its tensors cannot be read."""
