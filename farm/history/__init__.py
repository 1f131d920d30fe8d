"""Past runs, and the baselines that they make."""

from contextlib import closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farm.history.store import History


def open_history(where: str | None, create: bool = False) -> "closing[History]":
    # SQLAlchemy takes long to import, and `farm check` and `farm --help` do not need it.
    from farm.history.store import History

    return closing(History(where, create))
