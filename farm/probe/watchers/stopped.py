"""Notices parameters that stop training midway. It looks at their attributes only, and never waits for a device."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from .. import loop_calls, models
from ..hooks import Hook, send
from ..training import Update, tracker
from . import _script
from ._optimizers import names_by_id, origin_of, origins, parameters_of, spread

_HOOK = Hook("stopped parameters", "midway")
# Every parameter is looked at in an optimizer's first steps. Later a sample is, until one of those has stopped.
_EARLY, _INTERVAL, _SAMPLE, _MAX_SCANS = 6, 6, 128, 256
# A parameter must have trained this many times in a row, and then not for as many steps as its reason needs.
_STEADY = 3
_STEPS_FOR = {"frozen": 3, "zero-lr": 4, "no-gradient": 4, "dropped": 4, "unheld": 4}
_STEPS_AMONG_BRANCHES = 24
_MAX_OPTIMIZERS, _MAX_NAMES = 32, 2000


@dataclass
class _Stop:
    reason: str
    since: int
    steps: int = 0


class _Trained:
    """The parameters of one optimizer, by their ids."""

    def __init__(self) -> None:
        self.steps = self._scans = self._last_newcomer = 0
        self.parameters: dict[int, Any] = {}
        self.runs: dict[int, int] = {}
        self.stops: dict[int, _Stop] = {}
        self._done: set[int] = set()
        """Those that have been reported, or that train only now and then."""
        self._resting: set[int] = set()
        """Those that were found to have lost their gradients, and may get them again."""
        self._has_branches = False
        self._sample: list[Any] = []
        self._frozen_sample: list[Any] = []
        self._layout: list[tuple[int, int, bool]] = []

    def is_due(self, update: Update) -> bool:
        if self.steps <= _EARLY or self.stops:
            return self._scans < _MAX_SCANS
        if self.steps % _INTERVAL or self._scans >= _MAX_SCANS:
            return False
        if self._layout != _layout_of(update) or any(each.requires_grad for each in self._frozen_sample):
            return True
        return not all(each.requires_grad for each in self._sample) or _lacks_gradient(self._sample)

    def scan(self, update: Update) -> None:
        self._scans += 1
        rates = {id(each): group.lr for group in update.groups for each in group.parameters}
        self.parameters.update((id(each), each) for group in update.groups for each in group.parameters)
        frozen = _frozen_at_first() if update.leads else {}
        thawed = {key: each for key, each in frozen.items() if each.requires_grad}
        held = {id(each) for optimizer in origins for each in parameters_of(optimizer)} if thawed else set()
        unheld = {key for key, each in thawed.items() if key not in held and key not in rates and each.grad is not None}
        unscheduled = _without_schedule(update)
        for key, parameter in {**self.parameters, **thawed}.items():
            if key not in self._done:
                reason = "unheld" if key in unheld else _reason_of(parameter, rates.get(key), update.lr)
                is_watched = self.runs.get(key, 0) >= _STEADY or key in unheld
                self._note(key, reason, is_watched or (reason == "zero-lr" and key in unscheduled))
        steady = [each for key, each in self.parameters.items() if self.runs.get(key) and key not in self._done]
        self._sample = spread(steady, _SAMPLE)
        self._frozen_sample = spread([each for key, each in frozen.items() if key not in thawed], _SAMPLE // 4)
        self._layout = _layout_of(update)

    def _note(self, key: int, reason: str, is_watched: bool) -> None:
        if not reason:
            if self.stops.pop(key, None) or (key in self.runs and not self.runs[key]):
                self._has_branches = True
                self._done.add(key)
            elif key not in self.runs and self.steps > 1:
                self._last_newcomer = self.steps
            self.runs[key] = self.runs.get(key, 0) + 1
        elif reason == "retired":
            self.stops.pop(key, None)
            self.runs.pop(key, None)
        elif is_watched:
            stop = self.stops.setdefault(key, _Stop(reason, tracker.updates + 1))
            stop.reason, stop.steps = reason, stop.steps + 1
        elif key in self.runs:
            self.runs[key] = 0

    def take_stopped(self, is_alone: bool) -> dict[str, dict[int, _Stop]]:
        stopped: dict[str, dict[int, _Stop]] = {}
        for key, stop in list(self.stops.items()):
            is_doubtful = self._has_branches and stop.reason == "no-gradient"
            if stop.steps >= (_STEPS_AMONG_BRANCHES if is_doubtful else _STEPS_FOR[stop.reason]):
                stopped.setdefault(stop.reason, {})[key] = self.stops.pop(key)
                if stop.reason == "no-gradient":
                    self._resting.add(key)
                self._done.add(key)
        # One of several optimizers may sit out a phase, and step all the same.
        if not is_alone and not any(each.grad is not None for each in self.parameters.values()):
            stopped.pop("no-gradient", None)
        return stopped

    def has_handed_over(self, stop: _Stop) -> bool:
        """True if others began to train when these stopped, as when tasks take turns."""
        returned = {key for key in self._resting if not _lacks_gradient([self.parameters[key]])}
        self._resting -= returned
        if returned and stop.reason == "no-gradient":
            return True
        return bool(self._last_newcomer) and self.steps - self._last_newcomer <= stop.steps + _INTERVAL

    def inherit(self, earlier: _Trained) -> None:
        self.parameters, self.runs, self._done = dict(earlier.parameters), dict(earlier.runs), set(earlier._done)


class _StopWatch:
    def __init__(self) -> None:
        self._trained: weakref.WeakKeyDictionary[Any, _Trained] = weakref.WeakKeyDictionary()
        self._latest: _Trained | None = None
        self._predecessors: weakref.WeakKeyDictionary[Any, _Trained] = weakref.WeakKeyDictionary()
        self._lines: set[str] = set()
        self._count = 0

    def note_optimizer(self, optimizer: Any) -> None:
        # Meta-learning makes optimizers at one line again and again, and none of them replaces the outer one.
        line = origin_of(optimizer).line
        if self._latest is not None and self._latest.steps >= _STEADY and line not in self._lines:
            self._predecessors[optimizer] = self._latest
        self._lines.add(line)

    def before_step(self, update: Update) -> None:
        if update.optimizer is None or update.skipped is True:
            return
        trained = self._trained.get(update.optimizer) or self._begin(update)
        if trained is None:
            return
        if self._latest is not trained and self._latest is not None:
            # What another optimizer steps has not been dropped.
            for key in [key for key in self._latest.stops if key in trained.parameters]:
                if self._latest.stops[key].reason == "dropped":
                    del self._latest.stops[key], self._latest.parameters[key]
        self._latest = trained
        trained.steps += 1
        if trained.is_due(update):
            trained.scan(update)
            for reason, stops in trained.take_stopped(is_alone=len(self._trained) == 1).items():
                _send(update, reason, stops, trained)

    def _begin(self, update: Update) -> _Trained | None:
        self._count += 1
        if self._count > _MAX_OPTIMIZERS:
            return None
        trained = self._trained[update.optimizer] = _Trained()
        earlier = self._predecessors.pop(update.optimizer, None)
        if earlier and any(id(each) in earlier.parameters for group in update.groups for each in group.parameters):
            trained.inherit(earlier)
        return trained


def _lacks_gradient(parameters: list[Any]) -> bool:
    """True if any of them does. An engine takes them all away before its step."""
    model = tracker.model
    if model is None or not model.managed:
        return any(each.grad is None for each in parameters)
    masters = model.masters
    return masters is not None and any(masters.shows_gradient(x) and masters.gradient_of(x) is None for x in parameters)


def _reason_of(parameter: Any, lr: float | None, highest_lr: float) -> str:
    """Why a parameter does not train at this step. `lr` is None if the optimizer does not hold it."""
    if lr is None:
        return "dropped" if parameter.requires_grad and parameter.grad is not None else "retired"
    if not parameter.requires_grad:
        return "frozen"
    if _lacks_gradient([parameter]):
        return "no-gradient"
    return "zero-lr" if highest_lr and not lr else ""


def _layout_of(update: Update) -> list[tuple[int, int, bool]]:
    return [(len(each.parameters), id(each.parameters[-1]), each.lr > 0) for each in update.groups if each.parameters]


def _frozen_at_first() -> dict[int, Any]:
    model = tracker.model
    if model is None or model.managed:
        return {}
    return {id(each): each for name, each in model.named.items() if name not in model.trainable}


def _without_schedule(update: Update) -> set[int]:
    """The parameters whose rate of 0 is not the start of a schedule."""
    groups = (
        each
        for each in update.optimizer.param_groups
        if not isinstance(each.get("initial_lr"), float) or not each["initial_lr"]
    )
    return {id(each) for group in groups for each in group["params"]}


def _still_in_model(names: list[str]) -> list[str]:
    """Leaves out those that others have replaced, which have their own watcher."""
    assert tracker.model is not None
    now = models.named_parameters([root for each in tracker.model.roots if (root := each()) is not None])
    return [name for name in names if name not in now or now[name] is tracker.model.named[name]]


def _send(update: Update, reason: str, stops: dict[int, _Stop], trained: _Trained) -> None:
    known, first = names_by_id(), next(iter(stops.values()))
    names = [known[key] for key in stops if key in known][:_MAX_NAMES]
    if not names or not (names := _still_in_model(names)):
        return
    plans = [each for each in _script.settings(r".*fr(eez|ozen).*") if type(each) in (int, float, list, tuple, dict)]
    # FreezeOut brings a layer's rate down to 0, and then freezes it.
    rates = {id(each): group.lr for group in update.groups for each in group.parameters}
    is_annealed = reason == "frozen" and all(rates.get(key, 0) <= update.lr / 1000 for key in stops)
    planned = reason != "unheld" and (any(plans) or is_annealed or trained.has_handed_over(first))
    fields = {"update": tracker.updates + update.leads, "since": first.since, "planned": planned}
    send("StoppedTraining", reason=reason, names=names, source=origin_of(update.optimizer).line, **fields)


def attach() -> None:
    watch = _StopWatch()
    loop_calls.NEW_OPTIMIZER.subscribe(_HOOK, watch.note_optimizer)
    loop_calls.STEP.subscribe(_HOOK, watch.before_step)
