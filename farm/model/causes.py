"""What may explain a finding: how a run differs from trusted ones, or what a check saw for itself."""

from dataclasses import dataclass, field
from typing import Literal

Part = Literal[
    "data", "model", "precision", "forward", "loss", "backward", "optimizer", "schedule", "ranks", "state",
    "environment", "unknown",
]  # fmt: skip


@dataclass(kw_only=True)
class Cause:
    """Something that may explain a finding or a warning. It never fails a stage by itself."""

    part: str
    """One of `Part`."""
    where: str = ""
    """The thing at fault, such as a module's name or `group 0: weight_decay`."""
    step: int | None = None
    """The update from which it shows."""
    message: str = ""
    """A check may leave this out, and the message of its finding is used."""
    source: str = ""
    """The code behind it, as `model.py:41`. The path is from the folder in which the command starts."""
    last_line: int | None = None
    """If that code is a whole function or class, its last line."""
    commit: str = ""
    """The commit that changed that code since the last good run, or `uncommitted`."""
    hunk: str = ""
    """That change, as a unified diff."""
    change: str = ""
    """A sentence that says how `hunk` bears on the cause, such as "Its source, model.py:41, changed in 3fa9c2d"."""


@dataclass(kw_only=True)
class ModuleRow:
    """One module's output in the first recorded forward pass that differs, or else in the first."""

    name: str
    type: str
    depth: int = 0
    state: Literal["identical", "noise", "parts", "follows", "varies", "new"] = "identical"
    """`parts` is where the runs part, `follows` differs after that, and `varies` differs among trusted runs too."""
    distance: float | None = None
    """About how far the output is from the trusted one, as a share of its size."""
    source: str = ""


@dataclass(kw_only=True)
class Comparison:
    """How one run's record compares with those of other runs."""

    outcome: Literal["identical", "noise", "different", "unknown"] = "unknown"
    summary: str = ""
    """The outcome in a sentence, such as "within float noise, from `blocks.0.attention` on"."""
    against: list[str] = field(default_factory=list)
    """The other runs, oldest first."""
    updates: int = 0
    """How many updates were compared."""
    causes: list[Cause] = field(default_factory=list)
    """The differences that follow from no other, likeliest first."""
    differences: list[Cause] = field(default_factory=list)
    """All else that differs, in the order of the data flow: consequences, and changes that had no effect."""
    modules: list[ModuleRow] = field(default_factory=list)
    """In the order in which they were called."""
    notes: list[str] = field(default_factory=list)
    """What could not be recorded or compared, such as the inside of a compiled model."""


def other_differences(comparison: Comparison, causes: list[Cause]) -> list[Cause]:
    """All that differs and is not among these causes, whose words may go on from the comparison's."""
    found = comparison.causes + comparison.differences
    return [each for each in found if not any(f"{cause.message};".startswith(f"{each.message};") for cause in causes)]
