"""The events that any source may give. Fields hold only what JSON can, and are stored by name."""

from dataclasses import dataclass, field
from typing import Literal

# If several sources give the same metric, the first in this list is used. `framework` is a trainer's own
# logging call, as the probe sees it. The probe's own readings are never merged with the others.
Source = Literal["report", "framework", "file", "log", "wandb", "probe"]


@dataclass(slots=True, kw_only=True)
class Event:
    time: float | None = None
    """Seconds since the stage began. None in a saved log."""
    rank: int | None = None
    """None where the writer is unknown, as on a launcher's shared pipe."""
    line: int | None = None
    """The line of the log that gave this event, from 1."""


@dataclass(slots=True, kw_only=True)
class Metrics(Event):
    """Named values for one step. Flags are 0 and 1."""

    values: dict[str, float]
    step: int | None = None
    source: Source = "log"
    recounted: bool = False
    """True if the step is from a count of batches or has no name, which release 8a870a5 numbered in another way."""


@dataclass(slots=True, kw_only=True)
class Blank(Event):
    """A log gave this name with no value, as in `val_acc=None`. It is sent once for each name."""

    name: str


@dataclass(slots=True, kw_only=True)
class Sync(Event):
    """One micro-batch's accumulation flag. If ranks share a pipe, each rank's copy is an event with no rank."""

    boundary: bool
    step: int | None = None
    epoch: float | None = None


@dataclass(slots=True, kw_only=True)
class Load(Event):
    """The result of loading one state dict."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unlisted_missing: int = 0
    """How many more keys were missing than the log names."""
    unlisted_unexpected: int = 0
    tied: list[str] = field(default_factory=list)
    """Keys absent from the file whose tensor was loaded under another name. They are not in `missing`."""
    continues: bool = False
    """True if this replaces the previous load, as another try or a further shard. `missing` is what both lack."""
    raised: bool = False
    """True if the loader raised an error, after which the script may try again."""
    whole: bool = False
    """True if no further shard can follow."""
    failure: str = ""
    """Why nothing was loaded at all, where the loader only warned."""
    what: str = ""
    """The model or file, for messages."""
    source: Source = "log"


@dataclass(slots=True, kw_only=True)
class Tick(Event):
    """Sent about once a second, with the node's CPU load since the previous tick, in cores."""

    cores: float = 0.0
    """How many cores the node has."""
    used: float = 0.0
    """Cores used by this stage."""
    others: float = 0.0
    """Cores used by everything else on the node, or taken by its hypervisor."""
    waiting: float = 0.0
    """Cores that this stage's threads were waiting for."""
    quiet: float = 0.0
    """Seconds since the stage last printed anything."""
    paused: float = 0.0
    """Seconds since the previous tick for which a node was paused. No event's `time` includes them."""


@dataclass(slots=True, kw_only=True)
class Stacks(Event):
    """One Python process's stacks, taken before a stalled stage is stopped."""

    text: str
    top: str = ""
    """The innermost frame of the user's own code."""


@dataclass(slots=True, kw_only=True)
class Notice(Event):
    """Something that the user should know and that fails nothing."""

    message: str


@dataclass(slots=True, kw_only=True)
class Unreadable(Event):
    """Some of the stage's metrics could not be read, so it cannot pass."""

    message: str
