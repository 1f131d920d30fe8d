"""What the rules of the `data` check give back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Problem:
    code: str
    update: int
    fault: str
    """What is wrong, in words that follow "from step 3 on,"."""
    fix: str
    source: str = ""
    where: str = ""
    part: str = "data"
    certain: bool = False
    """True for a finding, and False for a warning."""
    lasts: bool = True
    """False if it happens at one step, and its words follow "at step 3,"."""
    observed: Any = None
    expected: Any = None
