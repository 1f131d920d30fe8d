"""What was found in the checkpoints and outputs that a stage left."""

from __future__ import annotations

from dataclasses import dataclass, field

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class Difference(Event):
    """How one set of tensors differs from the set that it should equal."""

    of: str
    """`checkpoint`, `reference` or `repeat`."""
    against: str
    compared: int = 0
    problem: str = ""
    """Why they could not be compared."""
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    unequal: dict[str, str] = field(default_factory=dict)
    """How, by name."""


@dataclass(slots=True, kw_only=True)
class Checkpoint(Event):
    path: str
    problem: str = ""
    """It is absent, old, damaged or incomplete."""
    absent: bool = False
    tensors: int = 0
    empty: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)
    step: int | None = None
    """The step that it says it was saved at."""


@dataclass(slots=True, kw_only=True)
class Output(Event):
    name: str
    """As the suite has it."""
    problem: str = ""
    values: int = 0
    non_finite: list[str] = field(default_factory=list)
    constant: str = ""
    """How it is constant, if it is."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Evenly spaced values of each array, for later runs to be compared with."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    text_digest: str = ""
