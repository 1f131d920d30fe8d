"""What the probe saw of the training loop: the use of gradients, the schedules, and parameters that stop training."""

from dataclasses import dataclass, field

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class StepExamined(Event):
    """The probe followed the gradients of one optimizer step from the backward passes that made them."""

    update: int
    clipped: bool = False
    scaled: bool = False


@dataclass(slots=True, kw_only=True)
class StepsUnseen(Event):
    """The probe cannot follow this process's gradients."""

    reason: str


@dataclass(slots=True, kw_only=True)
class Misstep(Event):
    """Something that was amiss in one optimizer step. It may be a fault only if it happens again."""

    kind: str
    """A key of `MISSTEPS` in checks/loop_missteps.py."""
    update: int
    optimizer: int = 0
    """Counts the process's optimizers."""
    optimizer_name: str = "the optimizer"
    nth_step: int = 0
    """Counts that optimizer's steps."""
    source: str = ""
    """The line of the call that is at fault."""
    names: list[str] = field(default_factory=list)
    """Some of the parameters that it concerns. Empty if it concerns all of the optimizer's."""
    count: int = 0
    """How many backward passes it concerns."""
    scale: float = 1.0
    certain: bool = True
    """False if the script does something that could give it a purpose."""


@dataclass(slots=True, kw_only=True)
class Schedule(Event):
    """How far a learning rate scheduler has come. Lengths and positions are in the scheduler's own steps."""

    update: int
    number: int = 0
    """Counts the process's schedulers."""
    kind: str = ""
    """The scheduler's class."""
    made_at: str = ""
    stepped_at: list[str] = field(default_factory=list)
    """The lines that have stepped it."""
    length: int | None = None
    ending: str = ""
    """What the rate does at `length`: `rises` again, is `zero`, has `faded` to a thousandth, or stays `flat`."""
    warm_up: int | None = None
    per_update: bool = False
    """True for a kind that is made to be stepped after every update."""
    patience: int | None = None
    """For ReduceLROnPlateau."""
    named_length: int | None = None
    """For a function of the user's, the one number in it that could be its length."""
    names_epochs: bool = False
    """True if the name of that number says that it counts epochs."""
    position: float = 0
    updates: int = 0
    """The steps of its optimizer since it was made, other than those that loss scaling skipped."""
    pace: int | None = None
    """Its steps to each update, if that has been the same for the last two updates or more."""
    interval: int | None = None
    """The updates before its latest step, counted from the step before or from its start."""
    moved: bool = False
    given_position: bool = False
    """True if the script tells it where it is, so that the number of its steps means nothing."""
    mid_update: bool = False
    """True if it has been stepped between a backward pass and the optimizer's step."""
    given_metric: bool = False
    """True if what it is given for a position looks like a loss."""
    for_each_process: bool = False
    """True if Accelerate steps it, which does so once for each process."""
    passes: int = 1
    """Backward passes to an update."""
    epochs: int | None = None
    """The value of the script's setting for the number of epochs."""
    epoch_updates: float | None = None
    """The updates in one pass over the training loader."""
    long_epochs: bool = False
    """True if an epoch is known to have several updates."""
    rate_changed: bool = False
    """True if its optimizer's learning rate has changed, by whatever means."""
    has_step_call: bool = True
    """False if nothing in the script's source looks like a call of its `step`."""
    stepped_first: bool = False
    """True if the line that steps it ran before its optimizer's first step."""
    overwritten: list[float] | None = None
    """The rate that it set and the one that was used, if its changes never reach an update."""
    neglected: str = ""
    """The optimizer that seems to be the one that it was meant for."""


@dataclass(slots=True, kw_only=True)
class StoppedTraining(Event):
    """Parameters that have not trained for several updates in a row, while others have."""

    update: int
    since: int
    """The first update at which the probe saw it."""
    reason: str
    """A key of `STOPS` in checks/weights_midway.py."""
    names: list[str] = field(default_factory=list)
    source: str = ""
    """The line that made their optimizer, or that put them into the model."""
    planned: bool = False
    """True if the script has a setting for freezing, or other parameters began to train as these stopped."""


@dataclass(slots=True, kw_only=True)
class RoundedAway(Event):
    """Parameters whose values have gradients and yet stay the same, because their dtype is too coarse."""

    update: int
    updates: int
    """For how many updates a sample of their values was followed."""
    dtype: str
    lr: float
    names: list[str] = field(default_factory=list)
    share: float = 0.0
    """The share of all the followed values that stayed the same."""
    hopeless: list[str] = field(default_factory=list)
    """Those of `names` that no update could change, even at the schedule's highest rate."""
    is_average: bool = False
    """True if `names` gives the variable that holds a moving average of the weights."""
    source: str = ""
    """The line that made their optimizer."""
