"""Turns a record, which maps names to values, into an event. Records come from JSON, tables and `wandb.log`."""

from collections.abc import Collection
from typing import Any

from farm.channel import numbers
from farm.events import Event, Metrics
from farm.events.core import Source
from farm.series.names import HELD_OUT, Kind, classify, step_place
from farm.util.errors import InputError

MAX_STEP = 2**53
MAX_RECORD = 4_000_000
MESSAGE_NAMES = ("message", "@message", "msg", "log", "line", "text", "textpayload", "_raw", "content", "body")
"""The names under which log collectors keep a line of a log."""
_SPLIT_NAMES = frozenset(("split", "phase", "mode", "stage", "set", "subset", "type"))


def too_long(line: int) -> InputError:
    return InputError(f"line {line} is longer than the limit of {MAX_RECORD:,} bytes")


def as_step(number: float) -> int | None:
    return int(number) if 0 <= number <= MAX_STEP else None


def step_name_among(names: Collection[str], step_name: str | None) -> str | None:
    if step_name is not None:
        return step_name if step_name in names else None
    # W&B's `_step` counts calls, so any other name for the step is better.
    places = {name: place + 100 * name.startswith("_") for name in names if (place := step_place(name)) is not None}
    return min(places, key=places.__getitem__, default="steps" if "steps" in names else None)


def eval_name(name: str) -> str:
    return name if classify(name)[0] in (Kind.EVAL, Kind.EVAL_LOSS, Kind.EPOCH) else f"eval/{name}"


def is_split(name: str) -> bool:
    """True for a column that says whether its row is from training or from an evaluation."""
    return name.lower() in _SPLIT_NAMES


def unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    """Moves the entries of a nested `metrics` mapping to the top level."""
    if not isinstance(record.get("metrics"), dict):
        return record
    return {name: value for name, value in record.items() if name != "metrics"} | dict(record["metrics"])


def record_event(
    record: dict[str, Any], step_name: str | None, line: int | None, source: Source = "file"
) -> list[Event]:
    record = unwrapped(record)
    values = {name.strip(): value for name, value in numbers(record).items()}
    step = values.pop(step_name_among(values, step_name) or "", -1.0)
    rank = values.pop("rank", -1.0)
    values = {name: value for name, value in values.items() if not name.startswith("_")}
    if any(is_split(name) and str(value).lower() in HELD_OUT for name, value in record.items()):
        values = {eval_name(name): value for name, value in values.items()}
    known_rank = int(rank) if 0 <= rank < 1e6 else None
    return [Metrics(values=values, step=as_step(step), rank=known_rank, source=source, line=line)] if values else []
