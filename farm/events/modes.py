"""What the probe sees of train mode, eval mode and causality. `update` is the number of updates made by then."""

from dataclasses import dataclass
from typing import Literal

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class ModeEvent(Event):
    update: int
    module: str = ""
    """As the script names it, such as `model.blocks.0`."""
    source: str = ""
    """The user's line, as `train.py:31`."""


@dataclass(slots=True, kw_only=True)
class TrainingMode(ModeEvent):
    """The mode of the layers that an optimizer trains. `module` is a part in eval mode, and empty if there is none."""

    layers: str = ""
    """Which of `dropout` and `batch norm` it has, in words."""
    whole: bool = False
    """True if the part holds all that the optimizer trains."""
    trained_before: bool = False
    """True if it was in train mode at an earlier update."""
    after_evaluation: bool = False
    """True if it was put in eval mode for an evaluation, and nothing has set its mode since."""
    has_reference: bool = False
    """True if it, or a model of its class, also runs without gradients at each update, as in DPO."""


@dataclass(slots=True, kw_only=True)
class TrainModePass(ModeEvent):
    """A pass that no backward pass used ran with dropout or batch norm in train mode."""

    layers: str = ""
    named: bool = False
    """True if the code around the call has names such as `evaluate` or `val_loader`."""
    scored: bool = False
    """True if a loss was then computed without gradients."""
    recurring: bool = False
    """True if the next update made the same call, as it would for a target network."""
    trains: bool = True
    """False if the process has made no backward pass."""


@dataclass(slots=True, kw_only=True)
class EvalModeUsed(ModeEvent):
    """The job ran a model in eval mode, or called `eval()` once training had begun. It is sent once."""


@dataclass(slots=True, kw_only=True)
class EvalPass(ModeEvent):
    """A model's first pass in eval mode. `module` is the one that drew random numbers, if one did."""

    random: Literal["", "dropout", "attention dropout", "train-mode layer", "noise"] = ""
    compiled: bool = False
    """True if the model is compiled, so that the modules inside it were not seen."""


@dataclass(slots=True, kw_only=True)
class NextTokenPass(ModeEvent):
    """A pass whose targets are its inputs shifted by one. `module` is the one that sees later tokens, if one does."""

    leak: Literal["", "no mask", "wrong mask", "softmax", "bidirectional", "convolution", "outputs", "gradients"] = ""
    certain: bool = False
    """True if no known design explains the leak."""
    layers: int = 0
    """How many attention, recurrent and convolutional layers were examined."""
    compared: bool = False
    """True if samples that begin with the same token could be compared."""
    traced: bool = False
    """True if the gradients of some outputs could be followed back to the tokens."""
