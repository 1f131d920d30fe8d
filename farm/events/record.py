"""The events in which the probe's recorder sends a run's record. Only the first rank records."""

from dataclasses import dataclass
from typing import Any, Literal

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class RecorderStarted(Event):
    pid: int
    listens: bool = True
    """False if it cannot be asked to record again, because the job trains outside its main thread."""


@dataclass(slots=True, kw_only=True)
class Recorded(Event):
    """One piece of the record."""

    part: Literal["update", "pass", "again", "hashes", "change", "closing"]
    """One of the first updates, a first pass with no optimizer, the pass after a finding, hashes of batches, a later
    change, or the last state."""
    content: dict[str, Any]
