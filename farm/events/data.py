"""What the probe sees of a job's data. `update` counts this process's optimizer steps from 1.

`source` is a line of the user's code, as `train.py:31`, and is empty if there is none.
"""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class BatchDigest(Event):
    """Checksums of all that one of the first updates trained on."""

    update: int
    inputs: int | None = None
    """Of the models' inputs."""
    loaded: int | None = None
    """Of the loaders' batches, if there are several ranks and a model was given those batches whole."""
    parts: list[int] = field(default_factory=list)
    """Of each input by itself, if there is `noise`. It is 0 for a mask or labels, and if all samples have one value."""
    noise: str = ""
    """The line that draws some input from torch's generator, if there are several ranks."""
    world: int = 1
    group: str | None = None
    """The ranks that should each have their own data. Empty with no wrapper, and None if that is not known."""
    source: str = ""


@dataclass(slots=True, kw_only=True)
class EpochBegan(Event):
    """One of the first passes over a loader that is trained on."""

    update: int
    loader: str
    dataset: str
    """The name of the dataset's class."""
    seed: int
    """What its workers' seeds are made from."""
    workers: int = 0
    subset: int | None = None
    """In its first epoch, a checksum of the indices of a `Subset` that the sampler deals out to several ranks."""
    shuffle_seed: int | None = None
    """In its first epoch, the seed by which a DistributedSampler shuffles the dataset before it takes its share."""
    source: str = ""


@dataclass(slots=True, kw_only=True)
class WorkerBatches(Event):
    """Sent by a loader's worker after each of its first two batches, whether or not they are trained on."""

    dataset: str
    seed: int
    worker: int
    pid: int
    iterable: bool = False
    digests: list[int | None] = field(default_factory=list)
    generators: dict[str, int] = field(default_factory=dict)
    """For each generator that its first batch drew from, a checksum of the state before."""


@dataclass(slots=True, kw_only=True)
class Repeat(Event):
    """An update repeats an earlier one, in a script that meant it to differ."""

    update: int
    earlier: int
    reason: Literal["set_epoch", "same order", "cycle", "reseeded", "restarted", "stale", "random state"]
    what: str = ""
    """The class of the sampler or the dataset that shuffles."""
    source: str = ""


class TargetsOfLoss(TypedDict, total=False):
    source: str
    counted: int
    """How many targets the loss does not ignore."""
    offset: int | None
    """How far after a logit's own position is the token that its target equals. None if the targets are not those."""
    direct: bool
    """True if the embedding of each position's own token reaches its logits."""
    causal: bool
    shifts: bool
    """True if the loss is a Hugging Face model's own next-token loss."""
    padding: int | None
    """How many counted targets lie in padding. None if no padding was seen, or the script may mask it itself."""


@dataclass(slots=True, kw_only=True)
class Targets(Event):
    """The cross-entropy losses of one of the first updates."""

    update: int
    losses: list[TargetsOfLoss] = field(default_factory=list)
    compiled: bool = False
    """True if torch.compile hid them."""


@dataclass(slots=True, kw_only=True)
class NoTargets(Event):
    """The loss is NaN, and a cross-entropy in it ignores all of its targets."""

    update: int
    source: str = ""


@dataclass(slots=True, kw_only=True)
class LossBroadcast(Event):
    """A loss broadcasts predictions and targets to a table that pairs each with each."""

    update: int
    predictions: list[int]
    targets: list[int]
    table: list[int]
    function: str = ""
    """Empty if the script computes the loss itself. The targets' shape is then inferred."""
    source: str = ""


@dataclass(slots=True, kw_only=True)
class LabelsCompared(Event):
    """Compares the labels of samples that came round again with those that they first had."""

    update: int
    again: int
    changed: int
    borrowed: int
    """How many of the changed labels had been another sample's."""
    chance: float
    """The share that would change if labels were dealt out at random."""
    source: str = ""


class EvaluatedSet(TypedDict):
    source: str
    purpose: Literal["held-out", "training", ""]
    """What the user's names say that it is."""
    own_model: bool
    """False for a model that is not trained, such as a teacher or a moving average."""
    eval_mode: bool
    samples: int
    shared: int
    """How many of them were trained on."""
    just_trained: int
    """How many were in the update before it or the one after it."""
    mixed: bool
    """True if one batch holds both samples that were trained on and a good share that were not."""
    chance: float
    """The share that would be shared if the samples were drawn independently."""


@dataclass(slots=True, kw_only=True)
class Evaluated(Event):
    """The sets of samples that were evaluated after one update."""

    update: int
    trained: int
    """How many training samples they were compared with."""
    complete: bool
    """True if those seem to be the whole training set."""
    sets: list[EvaluatedSet] = field(default_factory=list)
