"""What a job makes of the GPUs and CPUs that its stage holds."""

from dataclasses import dataclass

from farm.events.core import Event


@dataclass(slots=True, kw_only=True)
class Device(Event):
    """A process has started to use a GPU, or has run a model without one."""

    on_gpu: bool = False
    problem: str = ""
    """Why torch cannot use a GPU in that process. Empty if it could have."""
    trains: bool = False


@dataclass(slots=True, kw_only=True)
class Unplaced(Event):
    """What the job's private Ray has been unable to place. Each of these replaces the one before."""

    message: str = ""
    """Empty once nothing is waiting."""
    hopeless: bool = False
    """True if it would not fit even when the job's other work had ended."""
