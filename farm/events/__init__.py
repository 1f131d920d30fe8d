"""The one event stream: logs, `farm.report`, the probe, files and the clock all become these."""

from farm.events.core import Blank, Event, Load, Metrics, Notice, Stacks, Sync, Tick, Unreadable

__all__ = ["Blank", "Event", "Load", "Metrics", "Notice", "Stacks", "Sync", "Tick", "Unreadable"]
