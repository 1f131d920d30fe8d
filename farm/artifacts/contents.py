"""What a checkpoint holds, whatever its format, and the names that tell weights from other state."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from farm.artifacts.tensors import Tensor

READABLE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
"""The files that are always read in a folder of no particular format, such as a Hugging Face model's."""
EXPORT_SUFFIXES = (".h5", ".hdf5", ".keras", ".onnx", ".gguf", ".msgpack")
"""Files that hold a model in another framework's format."""
MODEL_SUFFIXES = (*EXPORT_SUFFIXES, ".npz", ".npy", ".pkl", ".pickle", ".joblib", ".zip")
"""Other files that may hold a model."""
OPTIMIZER_NAME = re.compile(r"optim(?!i[sz]ed|al)|^opt(?![a-z]|[-_]\d+(\.\d+)?[mb])")
MUST_BE_FINITE_NAME = re.compile(OPTIMIZER_NAME.pattern + r"|_(pre|post)processor_step_")
"""State that is read although it is not the model: an optimizer's, and the statistics of LeRobot's normalizers."""
NOT_WEIGHTS_NAME = re.compile(
    MUST_BE_FINITE_NAME.pattern
    + r"|schedul|random_state|^extra_state|training_args|loader|(?<![a-z])(rng|(grad)?scaler|callbacks|loops|sampler)"
)


@dataclass
class Contents:
    weights: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer's state and any further models. They must be finite, but a converter may drop them."""
    step: int | None = None
    opaque: bool = False
    """True if all its files are present, but some or all of its weights cannot be read."""
    unchecked: list[str] = field(default_factory=list)
    """Each part whose values were not read, with what was checked of it."""

    @classmethod
    def unread(cls, name: str, checked: str) -> Contents:
        return cls(opaque=True, unchecked=[f"{name} (checked: {checked})"])
