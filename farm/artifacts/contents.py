"""What a checkpoint holds, whatever its format, and the names that tell weights from other state."""

import re
from dataclasses import dataclass, field

from farm.artifacts.tensors import Tensor

OPTIMIZER_NAME = re.compile(r"optim(?!i[sz]ed|al)|^opt(?![a-z]|[-_]\d+(\.\d+)?[mb])")
NOT_WEIGHTS_NAME = re.compile(
    OPTIMIZER_NAME.pattern
    + r"|schedul|random_state|training_args|loader|(?<![a-z])(rng|(grad)?scaler|callbacks|loops|sampler)"
)


@dataclass
class Contents:
    weights: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer's state and any further models. They must be finite, but a converter may drop them."""
    step: int | None = None
    opaque: bool = False
    """True if all its files are present, but its tensors cannot be read."""
