"""Reads how long a scheduler was made to run. It never calls a schedule's function, which is the user's code."""

from __future__ import annotations

import functools
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

_FADED = 1e-3


@dataclass
class Shape:
    """These are fields of the `Schedule` event."""

    length: int | None = None
    ending: str = ""
    warm_up: int | None = None
    per_update: bool = False
    patience: int | None = None
    named_length: int | None = None
    names_epochs: bool = False


def parts_of(scheduler: Any) -> list[Any]:
    return list(vars(scheduler).get("_schedulers", ()))


def shape_of(scheduler: Any) -> Shape:
    """A subclass may mean something else by the same attributes, so only torch's own classes have a shape."""
    kind, own = type(scheduler), vars(scheduler)
    if kind is lr_scheduler.SequentialLR:
        first, last = shape_of(parts_of(scheduler)[0]), shape_of(parts_of(scheduler)[-1])
        milestones = own["_milestones"] or [0]
        warm_up = first.warm_up and min(first.warm_up, int(milestones[0]))
        return Shape(last.length and int(milestones[-1]) + last.length, last.ending, warm_up)
    if kind is lr_scheduler.ChainedScheduler:
        shapes = [shape_of(each) for each in parts_of(scheduler)]
        longest = max(shapes, key=lambda each: each.length or 0)
        return Shape(longest.length, longest.ending, max(each.warm_up or 0 for each in shapes) or None)
    if kind is lr_scheduler.CosineAnnealingLR:
        return Shape(_whole(own["T_max"]), "rises")
    if kind is lr_scheduler.OneCycleLR:
        return Shape(_whole(own["total_steps"]), "flat", per_update=True)
    if kind is lr_scheduler.PolynomialLR:
        return Shape(_whole(own["total_iters"]), "zero")
    if kind is lr_scheduler.LinearLR and own["start_factor"] < own["end_factor"]:
        return Shape(warm_up=_whole(own["total_iters"]))
    if kind is lr_scheduler.LinearLR:
        return Shape(_whole(own["total_iters"]), "flat" if own["end_factor"] else "zero")
    if kind is lr_scheduler.MultiStepLR and own["milestones"] and own["gamma"] < 1:
        return Shape(_whole(max(own["milestones"])), "flat")
    if kind in (lr_scheduler.StepLR, lr_scheduler.ExponentialLR) and 0 < own["gamma"] < 1:
        cuts = math.ceil(math.log(_FADED) / math.log(own["gamma"]) - 1e-9)
        return Shape(_whole(cuts * own.get("step_size", 1)), "faded")
    if kind is lr_scheduler.ReduceLROnPlateau:
        return Shape(patience=own["patience"])
    if kind is lr_scheduler.LambdaLR:
        given = _arguments_of(own["lr_lambdas"][0])
        length, warm_up = _whole(given.get("num_training_steps")), _whole(given.get("num_warmup_steps"))
        if not (length or warm_up):
            return _guess_from(own["lr_lambdas"][0])
        return Shape(length, "zero" if length else "", warm_up, per_update=bool(length or warm_up))
    return Shape(per_update=kind is lr_scheduler.CyclicLR)


def _arguments_of(function: Any) -> dict[str, Any]:
    """transformers binds a schedule's arguments with `partial`, and diffusers with a closure."""
    if isinstance(function, functools.partial):
        return function.keywords
    if type(function) is not type(_whole):
        return {}
    return _closure_of(function)


def _closure_of(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        # A variable that has yet to be assigned has an empty cell.
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _guess_from(function: Any) -> Shape:
    """A function that uses one whole number beside its warm-up, and converts no units, may be that long."""
    if type(function) is not type(_whole):
        return Shape()
    code = function.__code__
    used = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    used.update(_closure_of(function))
    used.update(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    if any(type(value) not in (int, float, type(math)) for value in used.values()):
        return Shape()
    named = {name: value for name, value in used.items() if type(value) is int and value > 1}
    numbers = {value for name, value in named.items() if "warm" not in name.lower()}
    numbers |= {each for each in code.co_consts if type(each) is int and each > 2}
    if len(numbers) != 1:
        return Shape()
    return Shape(named_length=numbers.pop(), names_epochs=any(re.search("(?i)^(?!.*warm).*epoch", x) for x in named))


def _whole(value: Any) -> int | None:
    return int(value) if isinstance(value, (int, float)) and 1 <= value < math.inf else None
