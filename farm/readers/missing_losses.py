"""Tells a loss that went missing from one that was never logged in that kind of record."""

import math
from typing import Any

from farm.readers.cells import is_empty
from farm.series.names import Kind, classify

_MIN_RECORDS_WITH_LOSS = 3
_MAX_KEY_SETS = 1000


class MissingLosses:
    """Some writers save NaN as null or as an empty cell, and others use those for "not logged"."""

    def __init__(self) -> None:
        self._with_loss: dict[frozenset[str], dict[str, float]] = {}
        """For each set of other keys, how many records had each loss. It is -inf once a record has had a null."""

    def read(self, record: dict[str, Any]) -> list[tuple[str, bool]]:
        """Returns each loss that the record lacks, and whether the earlier records with the same keys had it."""
        kinds = {name: classify(name)[0] for name in record}
        losses = [name for name, kind in kinds.items() if kind is Kind.LOSS]
        if not losses:
            return []
        missing = {name for name, value in record.items() if value is None or (type(value) is str and is_empty(value))}
        others = frozenset(name for name in kinds.keys() - missing if kinds[name] not in (Kind.LOSS, Kind.GRAD_NORM))
        if len(self._with_loss) > _MAX_KEY_SETS:
            self._with_loss.clear()
        counts = self._with_loss.setdefault(others, {})
        evaluates = any(kinds[name] in (Kind.EVAL, Kind.EVAL_LOSS) for name in others)
        lacking = []
        for name in losses:
            if name not in missing:
                counts[name] = counts.get(name, 0) + 1
            elif record[name] is not None:
                lacking.append((name, counts.get(name, 0) > 0 or (missing == {name} and not evaluates)))
            elif self._count(name, others) >= _MIN_RECORDS_WITH_LOSS:
                lacking.append((name, True))
            else:
                counts[name] = -math.inf
                lacking.append((name, False))
        return lacking

    def _count(self, loss: str, others: frozenset[str]) -> float:
        if loss in self._with_loss[others]:
            return self._with_loss[others][loss]
        # A value derived from the loss, such as perplexity, turns null with it, so earlier records had more keys.
        return max((counts.get(loss, 0) for wider, counts in self._with_loss.items() if wider > others), default=0)
