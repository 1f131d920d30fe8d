"""Watches each trainable parameter until it has had a gradient and has moved, which takes a healthy run few steps."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch

from . import tensors, transfers
from .hooks import Hook, send
from .idle import IdleParts
from .models import Model, world_size

HOOK = Hook("parameter watch", "parameters")
# Below this, a gradient is rounding noise around a true zero, as for an attention key's bias.
_NOISE = 1e-7
# A parameter is called unmoved after this many updates that were large enough to show in its dtype.
_VISIBLE_UPDATES = 3
_MAX_NAMES, _SAMPLE, _MEASURES = 2000, 256, 5
_GRAD = operator.attrgetter("grad")
_NO_MODEL = "the optimizer holds only tensors that require no gradient, and no model's parameters match them"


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
    norm: Any = None

    def see(self, gradient: Any) -> None:
        seen, self.was_reached = tensors.max_abs(gradient), True
        self.max_gradient = seen if self.max_gradient is None else torch.fmax(self.max_gradient, seen)

    def measure(self, master: Any) -> tuple[Any, ...]:
        """The largest gradient since the last call, both checksums, the norm, and whether the master is ahead."""
        gradient, self.max_gradient = 0.0 if self.max_gradient is None else self.max_gradient, None
        if self.norm is None:
            self.norm = tensors.norm([self.parameter])
        checksum, is_behind = tensors.checksum(self.parameter) if self.was_reached else self.first_checksum, False
        if master is not None:
            own = tensors.sample(self.parameter, _SAMPLE)
            is_behind = (tensors.sample(master, _SAMPLE).to(own.device, own.dtype, non_blocking=True) != own).any()
        return gradient, self.first_checksum, checksum, self.norm, is_behind


class ParameterWatch:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = {id(each): name for name, each in model.trainable.items()}
        self._watched = {id(p): _Watched(name, p, tensors.checksum(p)) for name, p in model.trainable.items()}
        self._intermittent: set[str] = set()
        self._own: list[str] | None = None
        self.idle_parts = IdleParts(model)
        self.learning_updates = self._last_first_gradient = self._overflows = 0
        self._learned = 0
        """The learning updates up to the latest look that a GPU has answered, less those that overflowed."""
        # The update of the latest report. It is infinite once every parameter has trained and no more are needed.
        self.reported_at = 0.0
        masters = model.masters
        for watched in self._watched.values() if model.managed else ():
            if masters is None or not masters.shows_gradient(watched.parameter):
                watched.hook = watched.parameter.register_hook(functools.partial(HOOK.run, watched.see))
        # A distributed optimizer gives each rank the masters of some parameters only.
        has_all = masters is None or not masters.stand_for or all(map(masters.is_whole, model.trainable.values()))
        self._is_partitioned = world_size() > 1 and not has_all

    def see_gradients(self, groups: list[Group], sampled: bool) -> None:
        masters = self._model.masters
        if not self._watched or (self._model.managed and masters is None):
            return
        gradient_of = _GRAD if masters is None else masters.gradient_of
        for watched in self._watched.values():
            if (sampled or not watched.has_gradient) and (gradient := gradient_of(watched.parameter)) is not None:
                watched.see(gradient)
        held = (each for group in groups for each in group.parameters if gradient_of(each) is None)
        for parameter in held if masters is None else filter(masters.shows_gradient, held):
            absent = self._watched.get(id(parameter))
            if absent is not None and not absent.has_gradient:
                absent.was_absent = True
            elif id(parameter) in self._names and parameter.requires_grad:
                self._intermittent.add(self._names[id(parameter)])

    def see_movement(self, groups: list[Group], skipped: Any = False, was_counted: bool = False) -> None:
        """A fused optimizer says on the device whether it `skipped`, so its update is among the learning ones."""
        own, count = {id(each): group for group in groups for each in group.parameters}, self.learning_updates
        looked_at = [] if skipped is True else list(self._watched.values())
        masters = self._model.masters
        values = [x for each in looked_at for x in each.measure(masters and masters.whole(each.parameter))]

        def deliver(numbers: list[float]) -> None:
            overflowed = numbers.pop()
            self._overflows += bool(overflowed) and was_counted
            self._learned = count - self._overflows
            for watched, *measured in () if overflowed else zip(looked_at, *[iter(numbers)] * _MEASURES):
                if id(watched.parameter) in self._watched:
                    self._judge(watched, own.get(id(watched.parameter)), *measured)

        transfers.read_later(HOOK, [*values, skipped], deliver)

    def _judge(self, watched: _Watched, group: Group | None, *measured: float) -> None:
        gradient, watched.first_checksum, checksum, watched.norm, is_behind = measured
        if gradient and not watched.has_gradient:
            watched.has_gradient, self._last_first_gradient = True, self._learned
            if watched.was_absent:
                self._intermittent.add(watched.name)
        if (watched.has_gradient and checksum != watched.first_checksum) or not watched.parameter.requires_grad:
            del self._watched[id(watched.parameter)]
            if watched.hook is not None:
                watched.hook.remove()
        elif group is not None:
            watched.stepped = True
            watched.had_lr |= group.lr > 0
            if is_behind:
                watched.visible_updates += 1
            elif gradient > _NOISE and group.lr > 0:
                self._note_update_size(watched, group.lr * (1 if group.adaptive else gradient))

    def _note_update_size(self, watched: _Watched, update: float) -> None:
        """Notes whether an update of this size must show in the parameter's dtype, or may be rounded away."""
        values = tensors.local(watched.parameter)
        if not values.numel():
            return
        if update > 8 * torch.finfo(values.dtype).eps * watched.norm / math.sqrt(values.numel()):
            watched.visible_updates += 1
        elif values.element_size() < 4 and not self._model.managed:
            watched.rounded_away = True

    def _cancels(self, watched: _Watched) -> bool:
        """A bias drops out of a difference of scores, as in a reward model, and of a batch norm that follows it."""
        if not (watched.was_reached and watched.name.endswith("bias")):
            return False
        weight = self._model.trainable.get(watched.name.removesuffix("bias") + "weight")
        waiting = self._watched.get(id(weight))
        return watched.parameter.numel() == 1 or (weight is not None and (waiting is None or waiting.has_gradient))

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
        idle = {key: each for key, each in self._watched.items() if not each.has_gradient and not self._cancels(each)}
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
            "other_tasks": self.idle_parts.other_tasks,
            "no_optimizer": [each.name for each in waiting if id(each.parameter) not in held],
            "unmoved": [each.name for each in waiting if each.visible_updates >= _VISIBLE_UPDATES],
            "intermittent": sorted(self._intermittent),
            "frozen": [name for name in self._model.named if name not in self._model.trainable],
        }
        trainable = self._model.trainable.values()
        moments = [value for name, value in state_of(optimizers) if name != "step" and torch.is_tensor(value)]
        masters, sharded = self._model.masters, self._model.sharded or self._is_partitioned
        dtypes = {"parameters": _dtypes(trainable), "optimizer state": _dtypes(moments)}
        if masters is not None and masters.of:
            dtypes |= {"parameters": _dtypes(masters.of.values()), "weights that the model runs on": _dtypes(trainable)}
        own = [name for key, name in self._names.items() if key in held] if sharded else None
        is_news, self._own = own != self._own, own
        send(
            "Parameters",
            update=update,
            world=world_size(),
            sharded=sharded,
            group=self._model.replica_group if self._is_partitioned else "",
            held=own if is_news and len(own or ()) <= _MAX_NAMES else None,
            unseen="" if trainable else _NO_MODEL,
            dtypes=dtypes,
            **{key: listed[:_MAX_NAMES] for key, listed in names.items()},
            unpicked={name: unpicked[name] for name in no_gradient[:_MAX_NAMES] if name in unpicked},
            optimizers=len(optimizers),
            stuck=dict(list(stuck.items())[:_MAX_NAMES]),
            trainable=sum(getattr(each, "ds_numel", None) or each.numel() for each in trainable),
            learning_updates=self._learned,
            settled_for=self._learned - self._last_first_gradient,
        )
        self.reported_at = math.inf if self._learned and not self._watched else update


def state_of(optimizers: list[Any]) -> list[tuple[Any, Any]]:
    """Returns every name and value in these optimizers' state, such as `exp_avg` and its tensor."""
    entries = (entry for optimizer in optimizers for entry in optimizer.state.values() if isinstance(entry, dict))
    return [item for entry in entries for item in entry.items()]


def _dtypes(values: Any) -> list[str]:
    return sorted({str(each.dtype).removeprefix("torch.") for each in values})
