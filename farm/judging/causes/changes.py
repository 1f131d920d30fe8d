"""Finds the settings that differ from the trusted runs'."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm.judging.causes.run import Run
from farm.judging.causes.settings import Key, Setting, settings_of
from farm.util.masking import MASK

PARTS = {
    "loader": "data",
    "type": "model",
    "module": "model",
    "config": "model",
    "shape": "model",
    "trainable": "model",
    "dtype": "precision",
    "autocast": "precision",
    "precision": "precision",
    "mode": "forward",
    "argument": "forward",
    "function": "forward",
    "losses": "loss",
    "loss": "loss",
    "wrapper": "ranks",
    "ranks": "ranks",
    "loss scale": "precision",
    "loop": "backward",
    "clip": "backward",
    "held": "optimizer",
    "optimizer": "optimizer",
    "group": "optimizer",
    "pace": "schedule",
    "scheduler": "schedule",
    "environment": "environment",
    "variable": "environment",
}
"""Each kind of setting, in the order of the data flow, with the part of training that it belongs to."""
OF_MODULES = ("type", "module", "shape", "mode", "argument", "function")
"""The kinds whose whole effect shows in their module's output."""
# For these kinds, a setting that one run lacks is a change. Others come and go with their owner.
_ABSENT = {"type": None, "shape": None, "variable": None, "held": False}


@dataclass
class Change:
    """One change to a setting, which may have been made to several modules or parameters at once."""

    kind: str
    name: str
    owners: list[str]
    now: Setting
    then: Setting


def find_changes(run: Run, trusted: Sequence[Run]) -> list[Change]:
    """`trusted` is newest first. A setting on which the last two disagree, or that one of them had too, is noise."""
    now, earlier = settings_of(run), [settings_of(each) for each in trusted]
    all_stepped = {key for key in now if key.kind == "optimizer"} == {
        key for key in earlier[0] if key.kind == "optimizer"
    }
    found: dict[tuple[str, ...], Change] = {}
    for key in dict.fromkeys([*now, *earlier[0]]):
        absent = Setting(_ABSENT[key.kind]) if key.kind in _ABSENT else None
        new, old = now.get(key, absent), earlier[0].get(key, absent)
        if new is None or old is None or new.value == old.value or not _counts(key, run, trusted[0], all_stepped):
            continue
        # An imported run's paths and secrets are hidden, and would differ on this machine anyway.
        if MASK in str(old.value):
            continue
        others = [setting.value for each in earlier[1:] if (setting := each.get(key, absent))]
        if new.value in others or (others and others[0] != old.value):
            continue
        # A layer's name says nothing here, so the same change to several is one change.
        apart = key.owner if key.kind in ("loss", "optimizer", "clip") else ""
        name = "" if key.kind in ("trainable", "dtype") else key.name
        group = key.kind, apart, name, repr(new.value), repr(old.value)
        owner = key.owner if name == key.name else ".".join(filter(None, (key.owner, key.name)))
        found.setdefault(group, Change(key.kind, name, [], new, old)).owners.append(owner)
    return sorted(found.values(), key=lambda each: list(PARTS).index(each.kind))


def _counts(key: Key, run: Run, then: Run, all_stepped: bool) -> bool:
    """Leaves out what another change says better, such as each parameter of a module that was removed."""
    if key.kind == "held":
        # A frozen parameter is rightly left out, and a record that was cut short may lack an optimizer.
        return all_stepped and key.owner in run.trainable and key.owner in then.trainable
    if key.kind == "type" and (key.owner not in run.modules or key.owner not in then.modules):
        has, lacks = (run, then) if key.owner in run.modules else (then, run)
        parent = has.modules[key.owner].parent
        return parent is not None and parent.name in lacks.modules
    return key.kind != "shape" or (key.owner in run.modules and key.owner in then.modules)
