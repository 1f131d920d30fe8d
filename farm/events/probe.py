"""Events that only the probe gives. `update` counts this process's optimizer steps from 1."""

from dataclasses import dataclass, field
from typing import Any

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class Parameters(Event):
    """What the trainable parameters have done so far. Those that are not named are healthy."""

    update: int
    world: int = 1
    sharded: bool = False
    """True if this rank holds only a shard, so that a parameter is idle only if every rank says so."""
    group: str = ""
    """Which ranks share these parameters' master weights among them, where a wrapper says so."""
    held: list[str] | None = None
    """The parameters of which this shard's optimizers hold a part. None if that is as before, or a very long list."""
    unseen: str = ""
    """Why no parameter can be watched, if that is so."""
    trainable: int = 0
    """The number of trainable values."""
    optimizers: int = 0
    """How many optimizers the process has."""
    frozen: list[str] = field(default_factory=list)
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    """The dtypes of the `parameters` and of the `optimizer state`."""
    learning_updates: int = 0
    """Updates that were not skipped and had a learning rate above zero."""
    settled_for: int = 0
    """How many learning updates have passed since any parameter last got its first gradient."""
    intermittent: list[str] = field(default_factory=list)
    """Parameters that get a gradient only now and then, as experts do."""
    no_gradient: list[str] = field(default_factory=list)
    unpicked: dict[str, str] = field(default_factory=dict)
    """Those of `no_gradient` that belong to an expert whose fellow experts train, each with that expert's name."""
    unused_heads: list[str] = field(default_factory=list)
    """Those of `no_gradient` that belong to a pretrained model's head, whose output the loss does not use."""
    other_tasks: list[str] = field(default_factory=list)
    """Those of `no_gradient` that belong to one of several heads, whose turn may be yet to come."""
    no_optimizer: list[str] = field(default_factory=list)
    """Parameters that get gradients but are in no optimizer."""
    unmoved: list[str] = field(default_factory=list)
    """Parameters that have not changed after several updates that were large enough to show."""
    stuck: dict[str, str] = field(default_factory=dict)
    """Parameters that have not changed for a reason that may be temporary, each with its reason."""


@dataclass(slots=True, kw_only=True)
class Optimized(Event):
    """The parameters that an optax optimizer was given."""

    names: list[str]
    frozen: bool = False
    """True if it is `set_to_zero`, with which a script freezes parameters on purpose."""


@dataclass(slots=True, kw_only=True)
class Unstepped(Event):
    """Counts backward passes since the last optimizer step. Sent at exit, and when there are unusually many."""

    update: int
    backwards: int
    cleared: int = 0
    """How often their gradients were thrown away."""
    reads_gradients: bool = False
    """True if the script's source has `.grad` in it, so that it may have used them first."""
    moved: bool = False
    """True if the parameters changed anyway: by hand, or through an optimizer that the probe does not know."""
    unmoved: list[list[int]] | None = None
    """The shapes of those among a sample of the parameters that have not changed."""
    losses: list[float] | None = None
    """The losses of the first passes, if all of the run's updates are of that kind."""


@dataclass(slots=True, kw_only=True)
class LossScaling(Event):
    """The job scales its loss, and so may skip a step that overflows. Sent before that step can be logged."""


@dataclass(slots=True, kw_only=True)
class Replica(Event):
    """Checksums of this rank's parameters after an update. Update 0 gives the initial weights."""

    update: int
    group: str = ""
    """The ranks that must agree. Empty if there is no wrapper such as DDP."""
    world: int = 1
    checksums: dict[str, int] = field(default_factory=dict)
    averager: str = ""
    """The class of an object in the script that averages the ranks' weights now and then."""
    local_steps: str = ""
    """The name of a variable that suggests the same."""
    lr: float | None = None
    is_unwrapped: bool = False
    """True if these parameters are trained beside a DDP wrapper, and not inside it."""


@dataclass(slots=True, kw_only=True)
class FirstGradients(Event):
    """A checksum of the gradients at the first step of a rank that has no wrapper."""

    checksum: int


@dataclass(slots=True, kw_only=True)
class ReplicaBuffers(Event):
    """Checksums of this rank's buffers that may be learned state, as the pass after an update begins."""

    update: int
    group: str = ""
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Fingerprint(Event):
    """The state just before the update that follows `step`."""

    step: int
    world: int = 1
    weights: int = 0
    optimizer: dict[str, float] = field(default_factory=dict)
    """The sum of magnitudes of each kind of state."""
    rng: dict[str, int] = field(default_factory=dict)
    inputs: int | None = None
    lr: float | None = None
    """None where the run ended at `step`."""
    magnitude: float | None = None
    """The sum of the weights' magnitudes, which rounding them hardly changes."""
    summed: int | None = None
    """How many tensors went into `weights` and `magnitude`: those that were trainable at the process's first update."""
    trainable: int | None = None
    """How many are trainable now."""
    adaptive_lr: bool = False
    """True if the learning rate depends on a metric, as with ReduceLROnPlateau."""
    backwards: int = 0
    """Backward passes since the process began."""
    labels: list[int] | None = None
    """As in `Saved`, for all of its files together. None unless a checkpoint was saved at `step`."""
    held: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each piece of state by the script's name for it, with its `kind` and its `digests`. These are taken at up to four
    moments: the `save`, the latest `load`, the next `call` of a module, and the `step` of the optimizer."""


@dataclass(slots=True, kw_only=True)
class Saved(Event):
    """A checkpoint, or one of its files, was written after this update."""

    update: int
    labels: list[int] = field(default_factory=list)
    """The numbers in its name, and the counters in it, such as `epoch` and `global_step`."""


@dataclass(slots=True, kw_only=True)
class RlTrainer(Event):
    """The job trains with a framework's class for reinforcement learning."""

    name: str


@dataclass(slots=True, kw_only=True)
class OpposedOptimizers(Event):
    """Two optimizers take turns, each with a loss of its own, and one's loss runs through the other's parameters."""


@dataclass(slots=True, kw_only=True)
class Link(Event):
    """A run that the job itself started in an experiment tracker."""

    name: str
    url: str


@dataclass(slots=True, kw_only=True)
class HookFailed(Event):
    """One of the probe's hooks raised an error and was turned off. The other hooks go on."""

    hook: str
    signals: list[str]
    """What can no longer be relied on: any of `steps` (every probe/* series), `loss`, `grad_norm`,
    `backwards`, `memory`, `parameters`, `replicas`, `loads`, `fingerprints`, `saves` and `script_metrics`."""
    error: str
