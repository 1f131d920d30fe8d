"""Events that only the probe gives. `update` counts this process's optimizer steps from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class Parameters(Event):
    """What the trainable parameters have done so far. Those that are not named are healthy."""

    update: int
    world: int = 1
    sharded: bool = False
    """This rank sees only a part, so a parameter is idle only if it is so on every rank."""
    trainable: int = 0
    """How many numbers."""
    frozen: list[str] = field(default_factory=list)
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    """Those of the `parameters` and of the `optimizer state`."""
    learning_updates: int = 0
    """Updates that were not skipped and had a learning rate above zero."""
    settled_for: int = 0
    """How many of those have passed since a parameter got its first gradient."""
    intermittent: list[str] = field(default_factory=list)
    """They get a gradient only now and then, as experts do."""
    no_gradient: list[str] = field(default_factory=list)
    no_optimizer: list[str] = field(default_factory=list)
    """They get gradients, and no optimizer holds them."""
    unmoved: list[str] = field(default_factory=list)
    """They had several updates large enough to show."""
    stuck: dict[str, str] = field(default_factory=dict)
    """Unmoved so far for a reason that may yet pass, by name."""


@dataclass(slots=True, kw_only=True)
class Unstepped(Event):
    """Backward passes since the last optimizer step, sent at exit and where there are oddly many."""

    update: int
    backwards: int
    cleared: int = 0
    """How often their gradients were thrown away."""


@dataclass(slots=True, kw_only=True)
class Replica(Event):
    """Checksums of this rank's parameters; at update 0, before the first."""

    update: int
    group: str = ""
    """The ranks that must agree. Empty where no wrapper says."""
    world: int = 1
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


@dataclass(slots=True, kw_only=True)
class Link(Event):
    """The job logs to a tracker itself."""

    name: str
    url: str


@dataclass(slots=True, kw_only=True)
class HookFailed(Event):
    """One of the probe's hooks raised an error and was turned off. The other hooks go on."""

    hook: str
    signals: list[str]
    """What this process no longer sends: any of `steps` (every probe/* series), `loss`, `grad_norm`,
    `backwards`, `memory`, `parameters`, `replicas`, `loads`, `fingerprints` and `script_metrics`."""
    error: str
