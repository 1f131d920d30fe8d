"""What was found in the checkpoints and outputs that a stage left."""

from dataclasses import dataclass, field
from typing import TypedDict

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class Difference(Event):
    """How one set of tensors differs from the set that it should equal."""

    of: str
    """`checkpoint`, `reference` or `repeat`."""
    against: str
    compared: int = 0
    problem: str = ""
    """Why the two sets could not be compared, if they could not."""
    skipped: str = ""
    """Why they were not compared, although nothing is wrong with either."""
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    unequal: dict[str, str] = field(default_factory=dict)
    """How each tensor differs, by its name."""


@dataclass(slots=True, kw_only=True)
class Checkpoint(Event):
    path: str
    problem: str = ""
    """Says so if the checkpoint is absent, old, damaged or incomplete."""
    absent: bool = False
    tensors: int = 0
    empty: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)
    step: int | None = None
    """The step that the checkpoint itself records."""
    unchecked: list[str] = field(default_factory=list)
    """Each part whose values were not read, with what was checked of it."""


class ArraySummary(TypedDict):
    shape: list[int]
    dtype: str
    digest: int
    """A checksum of its bytes."""
    signs: int
    """A checksum of its values' signs."""
    norm: float
    sample: list[float]
    """Up to 16 values, from places that depend only on its size."""
    non_finite: list[str]
    """Which of `nan`, `inf` and `-inf` it holds. They count as 0 in the other fields."""


@dataclass(slots=True, kw_only=True)
class Snapshot(Event):
    """The arrays in one of a JAX or Keras stage's checkpoints. A stage's snapshots come in order, once it has ended."""

    path: str
    format: str = "orbax"
    number: int | None = None
    """The step or the epoch in its name."""
    is_final: bool = False
    ended_at: int | None = None
    """For the final checkpoint, the stage's last step. The judge fills it in."""
    arrays: dict[str, ArraySummary] = field(default_factory=dict)
    frozen: list[str] | None = None
    """The Keras layers that are not trainable, if the file says which those are."""
    damaged: str = ""
    missing: str = ""
    """The library that is needed to read it, if the job's environment lacks that."""


@dataclass(slots=True, kw_only=True)
class Output(Event):
    name: str
    """The output's name in the suite."""
    problem: str = ""
    values: int = 0
    non_finite: list[str] = field(default_factory=list)
    constant: str = ""
    """Describes the repetition if the output is constant, and is empty otherwise."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Evenly spaced values of each array, for later runs to be compared with."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    text_digest: str = ""
