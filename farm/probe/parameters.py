"""Watches each trainable parameter until it has had a gradient and has moved. In a healthy run that is soon."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from . import tensors

# Below this, a gradient is rounding noise around a true zero, as for an attention key's bias.
_NOISE = 1e-7
_CLEAR_UPDATES = 3
_MAX_NAMES = 2000


@dataclass
class Group:
    """One of an optimizer's groups, at one step."""

    parameters: list[Any]
    lr: float
    adaptive: bool


@dataclass
class _Watched:
    name: str
    parameter: Any
    start: Any
    peak: Any = None
    has_gradient: bool = False
    was_absent: bool = False
    stepped: bool = False
    had_lr: bool = False
    clear_updates: int = 0
    rounded_away: bool = False
    hook: Any = None

    def see(self, gradient: Any) -> None:
        seen = tensors.peak(gradient)
        self.peak = seen if self.peak is None else torch.fmax(self.peak, seen)


class ParameterWatch:
    def __init__(self, named: dict[str, Any], by_hooks: bool, master_weights: bool) -> None:
        """`by_hooks` is for engines that take `.grad` away before the step."""
        self.named = {name: each for name, each in named.items() if each.requires_grad}
        self._frozen = [name for name in named if name not in self.named]
        self._names = {id(each): name for name, each in self.named.items()}
        self._watched = {id(each): _Watched(name, each, tensors.checksum(each)) for name, each in self.named.items()}
        self._by_hooks, self._master_weights = by_hooks, master_weights
        self._intermittent: set[str] = set()
        self.learning_updates = self._last_first_gradient = 0
        for watched in self._watched.values() if by_hooks else ():
            watched.hook = watched.parameter.register_hook(watched.see)

    @property
    def done(self) -> bool:
        return not self._watched

    def see_gradients(self, groups: list[Group], sampled: bool) -> None:
        if self._by_hooks or not self._watched:
            return
        for watched in self._watched.values():
            if watched.parameter.grad is not None and (sampled or not watched.has_gradient):
                watched.see(watched.parameter.grad)
        for parameter in (each for group in groups for each in group.parameters if each.grad is None):
            absent = self._watched.get(id(parameter))
            if absent is not None and not absent.has_gradient:
                absent.was_absent = True
            elif id(parameter) in self._names and parameter.requires_grad:
                self._intermittent.add(self._names[id(parameter)])

    def after_step(self, groups: list[Group]) -> None:
        """For sampled steps that were not skipped."""
        own = {id(each): group for group in groups for each in group.parameters}
        for key, watched in list(self._watched.items()):
            group, parameter = own.get(key), watched.parameter
            gradient = 0.0 if watched.peak is None else float(watched.peak)
            watched.peak = None
            if gradient and not watched.has_gradient:
                watched.has_gradient, self._last_first_gradient = True, self.learning_updates
                if watched.was_absent:
                    self._intermittent.add(watched.name)
            moved = watched.has_gradient and int(tensors.checksum(parameter)) != int(watched.start)
            if moved or not parameter.requires_grad:
                del self._watched[key]
                if watched.hook is not None:
                    watched.hook.remove()
            elif group is not None:
                watched.stepped = True
                watched.had_lr |= group.lr > 0
                if gradient > _NOISE and group.lr > 0:
                    self._weigh(watched, group.lr * (1 if group.adaptive else gradient))

    def _weigh(self, watched: _Watched, update: float) -> None:
        """Whether an update of this size had to show in the parameter's dtype."""
        values = tensors.local(watched.parameter)
        if not values.numel():
            return
        size = float(tensors.norm([values])) / math.sqrt(values.numel())
        if update > 8 * torch.finfo(values.dtype).eps * size:
            watched.clear_updates += 1
        elif values.element_size() < 4 and not self._master_weights:
            watched.rounded_away = True

    def report(self, held: set[int]) -> dict[str, Any]:
        """Fields of `Parameters`. `held` has the ids of what any optimizer holds."""
        waiting = [each for each in self._watched.values() if each.has_gradient]
        stuck = {}
        for each in waiting:
            if id(each.parameter) in held and not each.stepped:
                stuck[each.name] = "their optimizer never steps"
            elif each.stepped and not each.had_lr:
                stuck[each.name] = "their group's learning rate is 0"
            elif each.rounded_away:
                stuck[each.name] = f"their updates are too small for {each.parameter.dtype}"
        names = {
            "no_gradient": [each.name for each in self._watched.values() if each.stepped and not each.has_gradient],
            "no_optimizer": [each.name for each in waiting if id(each.parameter) not in held],
            "unmoved": [each.name for each in waiting if each.clear_updates >= _CLEAR_UPDATES],
            "intermittent": sorted(self._intermittent),
            "frozen": self._frozen,
        }
        return {
            **{key: listed[:_MAX_NAMES] for key, listed in names.items()},
            "stuck": dict(list(stuck.items())[:_MAX_NAMES]),
            "trainable": sum(getattr(each, "ds_numel", None) or each.numel() for each in self.named.values()),
            "learning_updates": self.learning_updates,
            "settled_for": self.learning_updates - self._last_first_gradient,
        }
