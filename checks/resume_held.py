"""Finds which of the named things that a process holds were changed by the original run and not restored."""

from dataclasses import dataclass
from typing import Any

from farm.checks.base import matches
from farm.events.probe import Fingerprint

# In the order in which they are blamed.
_KINDS = {
    "average": "{} (a moving average of the weights)",
    "weights": "{}",
    "optimizer": "{} (an optimizer's state)",
    "copy": "{} (a second model, or a copy of the weights)",
    "counter": "{} (a moving average's count of updates)",
    "buffer": "{} (a buffer)",
    "statistic": "{} (running state that is in no state dict)",
    "scaler": "{} (the GradScaler's loss scale)",
    "plateau": "{} (the scheduler's best value and patience)",
    "scheduler": "{} (the scheduler's step)",
    "attribute": "{} (a tensor that is not registered as a buffer)",
}
# A script may rebuild these in another way and lose nothing, so they only explain a difference in the curves.
_ONLY_EXPLAIN = ("scheduler", "attribute", "weights")


@dataclass(frozen=True)
class Lost:
    name: str
    kind: str
    only_explains: bool = False
    is_certain: bool = False

    def __str__(self) -> str:
        return self.name if self.kind == "buffer" and " " in self.name else _KINDS[self.kind].format(self.name)


def lost_pieces(then: Fingerprint, now: Fingerprint, others: list[Fingerprint], ignore: list[str]) -> list[Lost]:
    """`others` are the original's fingerprints at other steps, which show what it changed."""
    if then.world != now.world or not now.held:
        return []
    same_batch = then.inputs is not None and (then.inputs, then.rng) == (now.inputs, now.rng)
    lost, kept_averages = [], 0
    for name, was in then.held.items():
        piece, before = now.held.get(name), list(was["digests"].values())
        kind = (piece or was)["kind"]
        earlier = [list(each.held[name]["digests"].values()) for each in others if name in each.held]
        is_new = kind in ("average", "optimizer") and any(each.held and name not in each.held for each in others)
        if matches(name, ignore) or not (is_new or any(_differ(before, each) for each in earlier)):
            continue
        if piece is None:
            # An optimizer with no state has no digest.
            lost += [Lost(name, kind, only_explains=True)] * (kind in ("average", "optimizer"))
            continue
        digests = dict(piece["digests"])
        # What was loaded may be overwritten before training. State is judged as loaded only if it was next seen
        # after another batch had moved it.
        if same_batch or "call" in digests or kind not in ("buffer", "statistic"):
            digests.pop("load", None)
        if kind in ("buffer", "statistic") and not same_batch and {"step"} in (set(digests), set(was["digests"])):
            continue  # It was seen only after another batch had moved it.
        if kind in ("statistic", "attribute") and "call" not in digests:
            continue  # The first pass made it.
        if _differ(before, list(digests.values())):
            lost.append(Lost(name, kind, only_explains=kind in _ONLY_EXPLAIN))
        else:
            kept_averages += kind == "average"
    if not kept_averages:
        # Beside an average that was restored, another may be only a model that it is copied into for evaluation.
        lost = [Lost(x.name, x.kind, x.only_explains, x.kind == "average" and not x.only_explains) for x in lost]
    return sorted(lost, key=lambda each: (each.only_explains, list(_KINDS).index(each.kind)))


def has_restored_model(then: Fingerprint, now: Fingerprint) -> bool:
    return any(
        _agree(list(was["digests"].values()), list(now.held[name]["digests"].values()))
        for name, was in then.held.items()
        if was["kind"] == "weights" and name in now.held
    )


def _agree(one: list[Any], other: list[Any]) -> bool:
    """True if two digests of the same size agree in either precision."""
    return any(a[0] == b[0] and (a[1] == b[1] or a[2] == b[2]) for a in one for b in other)


def _differ(one: list[Any], other: list[Any]) -> bool:
    """True if some digests are of the same size, and none of those agree."""
    return any(a[0] == b[0] for a in one for b in other) and not _agree(one, other)
