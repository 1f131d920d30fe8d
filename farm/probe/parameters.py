"""Watches each trainable parameter until it has had a gradient and has moved, which takes a healthy run few steps."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from . import tensors
from .hooks import Hook, send
from .idle import IdleParts
from .models import Model, world_size

HOOK = Hook("parameter watch", "parameters")
# Below this, a gradient is rounding noise around a true zero, as for an attention key's bias.
_NOISE = 1e-7
# A parameter is called unmoved after this many updates that were large enough to show in its dtype.
_VISIBLE_UPDATES = 3
_MAX_NAMES = 2000


@dataclass
class Group:
    """One of an optimizer's parameter groups, at one step."""

    parameters: list[Any]
    lr: float
    adaptive: bool


def groups_of(optimizer: Any) -> list[Group]:
    adaptive = "SGD" not in type(optimizer).__name__
    rates = [group.get("lr") for group in optimizer.param_groups]
    # A rate that is absent, or on the GPU where reading it would wait, counts as barely above 0.
    known = [1e-12 if rate is None or getattr(rate, "is_cuda", False) else float(rate) for rate in rates]
    return [Group(group["params"], lr, adaptive) for group, lr in zip(optimizer.param_groups, known)]


@dataclass
class _Watched:
    name: str
    parameter: Any
    first_checksum: Any
    max_gradient: Any = None
    has_gradient: bool = False
    was_reached: bool = False
    """True once a backward pass has reached it, even with a gradient of 0."""
    was_absent: bool = False
    stepped: bool = False
    had_lr: bool = False
    visible_updates: int = 0
    rounded_away: bool = False
    hook: Any = None

    def see(self, gradient: Any) -> None:
        seen, self.was_reached = tensors.max_abs(gradient), True
        self.max_gradient = seen if self.max_gradient is None else torch.fmax(self.max_gradient, seen)

    @property
    def cancels(self) -> bool:
        """A score's bias drops out of a difference of scores, as in a Wasserstein critic or a reward model."""
        return self.was_reached and self.name.endswith("bias") and self.parameter.numel() == 1


class ParameterWatch:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = {id(each): name for name, each in model.trainable.items()}
        self._watched = {id(p): _Watched(name, p, tensors.checksum(p)) for name, p in model.trainable.items()}
        self._intermittent: set[str] = set()
        self.idle_parts = IdleParts(model)
        self.learning_updates = self._last_first_gradient = 0
        # The update of the latest report. It is infinite once every parameter has trained and no more are needed.
        self.reported_at = 0.0
        for watched in self._watched.values() if model.managed else ():
            watched.hook = watched.parameter.register_hook(functools.partial(HOOK.run, watched.see))

    def see_gradients(self, groups: list[Group], sampled: bool) -> None:
        if self._model.managed or not self._watched:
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

    def see_movement(self, groups: list[Group]) -> None:
        """Waits for the device, so call it only after a sampled update."""
        own = {id(each): group for group in groups for each in group.parameters}
        for key, watched in list(self._watched.items()):
            group, parameter = own.get(key), watched.parameter
            gradient = 0.0 if watched.max_gradient is None else float(watched.max_gradient)
            watched.max_gradient = None
            if gradient and not watched.has_gradient:
                watched.has_gradient, self._last_first_gradient = True, self.learning_updates
                if watched.was_absent:
                    self._intermittent.add(watched.name)
            moved = watched.has_gradient and int(tensors.checksum(parameter)) != int(watched.first_checksum)
            if moved or not parameter.requires_grad:
                del self._watched[key]
                if watched.hook is not None:
                    watched.hook.remove()
            elif group is not None:
                watched.stepped = True
                watched.had_lr |= group.lr > 0
                if gradient > _NOISE and group.lr > 0:
                    self._note_update_size(watched, group.lr * (1 if group.adaptive else gradient))

    def _note_update_size(self, watched: _Watched, update: float) -> None:
        """Notes whether an update of this size must show in the parameter's dtype, or may be rounded away."""
        values = tensors.local(watched.parameter)
        if not values.numel():
            return
        size = float(tensors.norm([values])) / math.sqrt(values.numel())
        if update > 8 * torch.finfo(values.dtype).eps * size:
            watched.visible_updates += 1
        elif values.element_size() < 4 and not self._model.managed:
            watched.rounded_away = True

    def send_report(self, update: int, optimizers: list[Any], held: set[int]) -> None:
        if self.reported_at > update:
            return
        waiting = [each for each in self._watched.values() if each.has_gradient]
        stuck = {}
        for each in waiting:
            if id(each.parameter) in held and not each.stepped:
                stuck[each.name] = "their optimizer never steps"
            elif each.stepped and not each.had_lr:
                stuck[each.name] = "their group's learning rate is 0"
            elif each.rounded_away:
                stuck[each.name] = f"their updates are too small for {each.parameter.dtype}"
        idle = {key: each for key, each in self._watched.items() if not each.has_gradient and not each.cancels}
        unpicked, unused_heads = self.idle_parts.explain(
            idle=set(idle),
            unreached={key for key, each in idle.items() if not each.was_reached},
            intermittent={key for key, name in self._names.items() if name in self._intermittent},
        )
        # The list may be cut, so those without an excuse come first.
        no_gradient = sorted((each.name for each in idle.values() if each.stepped), key=unpicked.__contains__)
        names = {
            "no_gradient": no_gradient,
            "unused_heads": unused_heads,
            "no_optimizer": [each.name for each in waiting if id(each.parameter) not in held],
            "unmoved": [each.name for each in waiting if each.visible_updates >= _VISIBLE_UPDATES],
            "intermittent": sorted(self._intermittent),
            "frozen": [name for name in self._model.named if name not in self._model.trainable],
        }
        trainable = self._model.trainable.values()
        moments = [value for name, value in state_of(optimizers) if name != "step" and torch.is_tensor(value)]
        send(
            "Parameters",
            update=update,
            world=world_size(),
            sharded=self._model.sharded,
            dtypes={"parameters": _dtypes(trainable), "optimizer state": _dtypes(moments)},
            **{key: listed[:_MAX_NAMES] for key, listed in names.items()},
            unpicked={name: unpicked[name] for name in no_gradient[:_MAX_NAMES] if name in unpicked},
            optimizers=len(optimizers),
            stuck=dict(list(stuck.items())[:_MAX_NAMES]),
            trainable=sum(getattr(each, "ds_numel", None) or each.numel() for each in trainable),
            learning_updates=self.learning_updates,
            settled_for=self.learning_updates - self._last_first_gradient,
        )
        self.reported_at = math.inf if self.learning_updates and not self._watched else update


def state_of(optimizers: list[Any]) -> list[tuple[Any, Any]]:
    """Returns every name and value in these optimizers' state, such as `exp_avg` and its tensor."""
    entries = (entry for optimizer in optimizers for entry in optimizer.state.values() if isinstance(entry, dict))
    return [item for entry in entries for item in entry.items()]


def _dtypes(values: Any) -> list[str]:
    return sorted({str(each.dtype).removeprefix("torch.") for each in values})
