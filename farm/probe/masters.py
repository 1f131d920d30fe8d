"""Follows training that goes round a parameter and its `.grad`, as Megatron's does.

The optimizer may hold master weights, which are copied into the model after each step. Gradients may be gathered in
`main_grad`, or be handed to the optimizer as `decoupled_grad`.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from . import holders, tensors

_SAMPLE = 16


def gradient_of(tensor: Any) -> Any:
    for name in ("decoupled_grad", "main_grad"):
        if torch.is_tensor(gradient := getattr(tensor, name, None)):
            return gradient
    return tensor.grad


def has_side_gradient(tensor: Any) -> bool:
    return any(torch.is_tensor(vars(tensor).get(name)) for name in ("decoupled_grad", "main_grad"))


class Masters:
    def __init__(self, modules: list[Any], reached: set[int], world: int) -> None:
        """`reached` has the ids of the tensors that the first backward passes gave gradients to."""
        owned = [list(torch.nn.Module.parameters(each)) for each in modules]
        self._owned = {id(each) for parameters in owned for each in parameters}
        running = [parameters for parameters in owned if not reached.isdisjoint(map(id, parameters))]
        self._running = {id(each) for parameters in running for each in parameters}
        # A reference model has the same values, so the model that has run comes first.
        ordered = (each for parameters in (*running, *owned) for each in parameters if each.requires_grad)
        self._candidates = weakref.WeakValueDictionary({id(each): each for each in ordered})
        self._reached, self._world = reached, world
        self.stand_for: dict[int, list[Any]] = {}
        """For the id of each master, the model's parameters. A flat master has many."""
        self.of: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """For the id of a parameter, the master that holds all or a part of it and nothing else."""
        self._paired_for: set[int] = set()
        self.held: set[int] = set()
        """The ids of what optimizers hold, with the model's parameters in place of their masters."""

    def pair(self, optimizers: list[Any]) -> None:
        """Waits for the device, but only if the optimizers hold other tensors than they did."""
        held = {id(p): p for each in optimizers for group in each.param_groups for p in group["params"]}
        if held.keys() == self._paired_for:
            return
        loose = [each for key, each in held.items() if key not in self._owned and key not in self._reached]
        free = {key: each for key, each in self._candidates.items() if key not in held}
        self.stand_for = {}
        for find in (_linked, _views, self._copies) if loose and free else ():
            for master, parameters in list(find(loose, list(free.values()))):
                self.stand_for[id(master)] = parameters
            loose = [each for each in loose if id(each) not in self.stand_for]
            taken = {id(each) for parameters in self.stand_for.values() for each in parameters}
            free = {key: each for key, each in free.items() if key not in taken}
        # A second model in single precision may be there only to hold the masters of one that runs in half.
        running = [each for key, each in free.items() if key in self._running]
        if any(each.element_size() < 4 for each in running):
            idle = self._owned - self._running
            kept = [each for key, each in held.items() if key in idle and each.dtype is torch.float32]
            self.stand_for.update((id(master), parameters) for master, parameters in self._copies(kept, running))
        self.of = weakref.WeakValueDictionary({id(x[0]): held[key] for key, x in self.stand_for.items() if not x[1:]})
        self._paired_for, self.held = set(held), set(map(id, self.in_model(list(held.values()))))

    def _copies(self, loose: list[Any], free: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Pairs all of the masters or none, since one tensor may look like a parameter by chance."""
        # With no backward pass to go by, a tensor that requires a gradient may well be trained for its own sake.
        loose = [each for each in loose if holders.is_readable(each) and (self._reached or not each.requires_grad)]
        free = list(filter(holders.is_readable, free)) if loose else []
        pairs = _equal_in_value(loose, free)
        taken = {id(each[0]) for each in pairs.values()}
        rest = [each for each in loose if id(each) not in pairs]
        running = [each for each in free if id(each) in self._running and id(each) not in taken]
        if len(rest) > 1 and [each.shape for each in rest] == [each.shape for each in running]:
            pairs.update((id(master), [each]) for master, each in zip(rest, running))
        elif rest and _may_be_flat(rest, running, self._world):
            pairs.update((id(master), running) for master in rest)
        # A lone vector, such as a learned temperature, may equal some bias of zero.
        elif rest or all(each.dim() < 2 for each in loose):
            return
        yield from ((each, pairs[id(each)]) for each in loose)

    def in_model(self, held: list[Any]) -> list[Any]:
        """Puts the model's parameters in place of the masters among these tensors."""
        return list({id(each): each for one in held for each in self.stand_for.get(id(one), (one,))}.values())

    def shows_gradient(self, parameter: Any) -> bool:
        """False if the script may have taken the parameter's gradient away by the time of the step."""
        return id(parameter) in self.of or id(parameter) in self._paired_for or has_side_gradient(parameter)

    def gradient_of(self, parameter: Any) -> Any:
        """The gradient as the optimizer gets it."""
        return gradient_of(self.of.get(id(parameter), parameter))

    def is_whole(self, parameter: Any) -> bool:
        """True if this rank's optimizers train all of the parameter."""
        return id(parameter) in self._paired_for or self.whole(parameter) is not None

    def whole(self, parameter: Any) -> Any:
        """The parameter's master, or None if this rank has only a part of that or none."""
        master = self.of.get(id(parameter))
        return master if master is not None and master.shape == parameter.shape else None


def _linked(loose: list[Any], free: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Megatron gives each parameter its master as `main_param`."""
    known = set(map(id, loose))
    return ((each.main_param, [each]) for each in free if id(vars(each).get("main_param")) in known)


def _views(loose: list[Any], free: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """A distributed optimizer holds this rank's slice of a parameter that needs no copy."""
    plain = sorted(filter(holders.is_readable, free), key=_address)
    starts = list(map(_address, plain))
    for each in filter(holders.is_readable, loose):
        if place := bisect.bisect_right(starts, _address(each)):
            inner, outer = tensors.local(each), tensors.local(plain[place - 1])
            if inner.data_ptr() + inner.nbytes <= outer.data_ptr() + outer.nbytes:
                yield each, [plain[place - 1]]


def _address(tensor: Any) -> int:
    return int(tensors.local(tensor).data_ptr())


def _equal_in_value(loose: list[Any], free: list[Any]) -> dict[int, list[Any]]:
    """Those that are alike, as biases of zero are, are paired in their order."""
    alike: dict[Any, list[Any]] = {}
    for each in free:
        alike.setdefault(_key(each, each.dtype), []).append(each)
    dtypes, pairs = dict.fromkeys(each.dtype for each in free), {}
    for master in loose:
        if found := next(filter(None, (alike.get(_key(master, dtype)) for dtype in dtypes)), None):
            pairs[id(master)] = [found.pop(0)]
    return pairs


def _key(tensor: Any, dtype: Any) -> tuple[Any, ...]:
    return tensor.shape, dtype, *tensors.sample(tensor, _SAMPLE).to(dtype).tolist()


def _may_be_flat(masters: list[Any], parameters: list[Any], world: int) -> bool:
    """Flat masters hold about all of the parameters' values, or this rank's share of them."""
    size, wanted = (sum(each.numel() for each in some) for some in (masters, parameters))
    return all(each.dim() == 1 for each in masters) and wanted / world / 2 <= size <= 2 * wanted
