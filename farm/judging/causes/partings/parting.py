"""Where two runs part."""

from dataclasses import dataclass, field

from farm.judging.causes.run import Item
from farm.judging.causes.values import Likenesses
from farm.model.causes import Cause

TARGETS = ("target", "targets", "labels")


@dataclass
class Parting:
    """Where two runs part."""

    cause: Cause
    """What can be said of it from the values alone."""
    kinds: tuple[str, ...]
    """The kinds of setting whose change could explain it, likeliest first."""
    item: Item | None = None
    modules: set[str] = field(default_factory=set)
    """The modules whose own settings could explain it."""
    is_exact: bool = True
    is_redrawn: bool = False
    """True if the values differ as other random draws would."""


def differing(likenesses: Likenesses) -> list[str]:
    return [name for name, each in likenesses.items() if each.differs]


def in_brackets(*words: str) -> str:
    return f" ({joined})" if (joined := "; ".join(filter(None, words))) else ""


def followed_by(*words: str) -> str:
    return "".join(f"; {each}" for each in words if each)
