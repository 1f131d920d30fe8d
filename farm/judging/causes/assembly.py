"""Gathers the recorder's events into a run's record, which is plain JSON and is stored with the run's curves."""

from typing import Any

from farm.events.record import Recorded, RecorderStarted
from farm.model.curve import Curve

FACT = "record"
FORMAT = 1
"""A record of another format is not compared, so this must change whenever the meaning of a field does."""
_DENSE_POINTS, _SPARSE_POINTS, _MAX_CHANGES = 256, 512, 200


class RecordBuilder:
    """A command may run several programs. The record is that of the first one that takes a step."""

    def __init__(self) -> None:
        self._record = _empty_record()
        self._first_pass: list[dict[str, Any]] = []
        """It stands in for the updates of a script that never steps an optimizer."""
        self._is_new_program = False
        self._is_closed = self._is_anothers = self._listens = False

    @property
    def can_be_asked(self) -> bool:
        """True if the recorder is there to take a last look before a stop."""
        return self._listens and not (self._is_closed or self._is_anothers)

    def add(self, event: Recorded | RecorderStarted) -> None:
        if isinstance(event, RecorderStarted):
            self._is_anothers, self._listens, self._is_closed = bool(self._record["updates"]), event.listens, False
            self._is_new_program = True
            return
        if self._is_anothers:
            return
        if self._is_new_program and event.part == "closing":
            self._is_closed = True
            return
        if self._is_new_program:
            # Each program numbers its modules from 0.
            self._record, self._first_pass, self._is_new_program = _empty_record(), [], False
        record, content = self._record, dict(event.content)
        if event.part in ("update", "pass", "again"):
            record["modules"] += content.pop("modules", [])
            record["code"] |= content.pop("code", {})
            record |= {name: content.pop(name) for name in ("environment", "precision") if name in content}
        if event.part == "update":
            record["updates"].append(content)
        elif event.part == "pass":
            self._first_pass = [content]
        elif event.part == "hashes":
            record["hashes"] += content["hashes"]
        elif event.part == "change":
            record["changes"] += [content][: _MAX_CHANGES - len(record["changes"])]
        else:
            record[event.part] = content
            self._is_closed |= event.part == "closing"

    def build(self, curves: dict[str, Curve]) -> dict[str, Any] | None:
        if not (updates := self._record["updates"] or self._first_pass):
            return None
        # A resumed run's series go on from the original's, but its recorder counts from 1.
        origin = curves["probe/lr"].steps[0] - 1 if "probe/lr" in curves else 0
        kept = {name: curves.get(f"probe/{name}", Curve()) for name in ("loss", "grad_norm", "lr")}
        thinned = {name: _thinned(curve, origin) for name, curve in kept.items()}
        return self._record | {"updates": updates, "curves": thinned}


def _empty_record() -> dict[str, Any]:
    return {"format": FORMAT, "modules": [], "code": {}, "updates": [], "changes": [], "hashes": []}


def _thinned(curve: Curve, origin: int) -> list[list[float]]:
    points = [[step - origin, float(f"{value:.9g}")] for step, value in zip(curve.steps, curve.values, strict=True)]
    later, stride = points[_DENSE_POINTS:], 1
    while len(later) > _SPARSE_POINTS:
        stride *= 2
        later = [each for each in later if each[0] % stride == 0]
    return points[:_DENSE_POINTS] + later
