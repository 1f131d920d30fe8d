"""Turns a record, which maps names to values, into an event. Records come from JSON, tables and `wandb.log`."""

import math
from collections.abc import Collection
from typing import Any

from farm.channel import numbers
from farm.events import Event, Metrics, Notice
from farm.events.core import Source
from farm.series.names import HELD_OUT, Kind, classify, step_place

MAX_STEP = 2**53
MAX_RECORD = 4_000_000
_SPLIT_NAMES = ("split", "phase", "mode", "stage")
_MIN_RECORDS_WITH_LOSS = 3
_MAX_KEY_SETS = 1000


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


def _unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    """Moves the entries of a nested `metrics` mapping to the top level."""
    if not isinstance(record.get("metrics"), dict):
        return record
    return {name: value for name, value in record.items() if name != "metrics"} | dict(record["metrics"])


def record_event(
    record: dict[str, Any], step_name: str | None, line: int | None, source: Source = "file"
) -> list[Event]:
    record = _unwrapped(record)
    values = {name.strip(): value for name, value in numbers(record).items()}
    step = values.pop(step_name_among(values, step_name) or "", -1.0)
    rank = values.pop("rank", -1.0)
    values = {name: value for name, value in values.items() if not name.startswith("_")}
    if any(str(record.get(name)).lower() in HELD_OUT for name in _SPLIT_NAMES):
        values = {eval_name(name): value for name, value in values.items()}
    known_rank = int(rank) if 0 <= rank < 1e6 else None
    return [Metrics(values=values, step=as_step(step), rank=known_rank, source=source, line=line)] if values else []


class JsonRecords:
    """Decides what a null loss means, since some JSON writers use null for NaN and others for "not logged".

    It is NaN if the earlier records with the same keys all had a loss.
    """

    def __init__(self, step_name: str | None) -> None:
        self._step_name = step_name
        self._with_loss: dict[frozenset[str], float] = {}
        """For each set of keys, how many records had a loss. It is -inf once a record has gone without."""

    def _count(self, keys: frozenset[str]) -> float:
        if keys in self._with_loss:
            return self._with_loss[keys]
        # A value derived from the loss, such as perplexity, turns null with it, so earlier records had more keys.
        return max((count for wider, count in self._with_loss.items() if wider > keys), default=0)

    def read(self, record: dict[str, Any], line: int | None = None) -> list[Event]:
        record = _unwrapped(record)
        notices: list[Event] = []
        kinds = {name: classify(name)[0] for name in record}
        others = [
            name for name in record if record[name] is not None and kinds[name] not in (Kind.LOSS, Kind.GRAD_NORM)
        ]
        if len(self._with_loss) > _MAX_KEY_SETS:
            self._with_loss.clear()
        for name in [name for name, kind in kinds.items() if kind is Kind.LOSS]:
            keys = frozenset((name, *others))
            if record[name] is not None:
                self._with_loss[keys] = self._with_loss.get(keys, 0) + 1
            elif self._count(keys) >= _MIN_RECORDS_WITH_LOSS:
                record[name] = math.nan
                notices.append(Notice(message=f"a null {name} was taken as NaN, since the records before it had one"))
            else:
                self._with_loss[keys] = -math.inf
                message = f"a null {name} was taken as not logged, though some JSON writers turn NaN into null"
                notices.append(Notice(message=message))
        return notices + record_event(record, self._step_name, line)
