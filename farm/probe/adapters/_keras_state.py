"""Reads the weights and the optimizer's state of a Keras model on JAX. All of this waits for the device."""

from __future__ import annotations

import math
import random
import weakref
import zlib
from typing import Any

import jax
import numpy as np

from ..hooks import send

# A layer that is skipped at random may have no gradient for several updates.
_PATIENCE = 32
_NOT_GRADIENT_SUMS = ("_trainable_variables", "_accumulated_gradients", "_model_variables_moving_average")
_MAX_NAMES = 2000


def _arrays(model: Any) -> dict[int, Any]:
    """Each variable's array, by the variable's id. Within an epoch, `fit` keeps the arrays apart from the variables."""
    groups = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_variables,
        "optimizer_variables": model.optimizer.variables,
    }
    if model._jax_state_synced or not model._jax_state:
        return {id(each): each.value for variables in groups.values() for each in variables}
    return {id(each): array for key, group in groups.items() for each, array in zip(group, model._jax_state[key])}


def _local(array: Any) -> Any:
    """This process's part of an array."""
    return np.asarray(array if getattr(array, "is_fully_addressable", True) else array.addressable_data(0))


def _digest(array: Any) -> int:
    return zlib.crc32(_local(array).tobytes())


def _magnitude(array: Any) -> float:
    return float(np.abs(_local(array).astype(np.float32)).sum(dtype=np.float64))


def fingerprint(model: Any, with_generators: bool) -> dict[str, Any]:
    arrays, state = _arrays(model), dict[str, float]()
    for each in model.optimizer.variables:
        # A variable's name ends with its kind, as in `dense_kernel_momentum`.
        if (kind := "step" if each.name == "iteration" else each.name.rpartition("_")[2]) != "rate":
            state[kind] = state.get(kind, 0.0) + _magnitude(arrays[id(each)])
    weights = [arrays[id(each)] for each in model.trainable_weights]
    seeds = [arrays[id(each)] for each in model.non_trainable_variables if each.name == "seed_generator_state"]
    _, key, place, *_ = np.random.get_state()
    generators = {
        "numpy": zlib.crc32(np.asarray(key).tobytes(), int(place)),
        "random": zlib.crc32(repr(random.getstate()).encode()),
        "keras": sum(map(_digest, seeds)),
    }
    return {
        "world": jax.process_count(),
        "weights": sum(map(_digest, weights)),
        "magnitude": sum(map(_magnitude, weights)),
        "optimizer": state,
        "rng": generators if with_generators else {},
    }


def _gradient_sums(optimizer: Any) -> dict[int, list[Any]]:
    """The optimizer's variables that add up each weight's gradients, such as Adam's moments, by the weight's id."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    weights = optimizer._trainable_variables if optimizer.built else []
    lists = [
        each
        for name, each in vars(optimizer).items()
        if isinstance(each, list) and len(each) == len(weights) and name not in (*_NOT_GRADIENT_SUMS, "_variables")
    ]
    return {id(weight): [x[n] for x in lists if hasattr(x[n], "assign")] for n, weight in enumerate(weights)}


class WeightWatch:
    """Watches each trainable weight until it has had a gradient and has moved, which takes a healthy run two steps."""

    def __init__(self) -> None:
        self._learning = self._settled_at = self._due_at = 0
        self._watched: dict[str, tuple[Any, int]] = {}
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def begin(self, model: Any, is_standard: bool) -> None:
        """Each `fit` may unfreeze more weights. Those that have already trained need no more watching."""
        self._model, self._is_standard, self._named = model, is_standard, dict[str, Any]()
        for each in model.weights:
            self._named[f"{each.path}{len(self._named)}" if each.path in self._named else each.path] = each
        self._watched = {
            name: (each, _digest(each.value))
            for name, each in self._named.items()
            if each.trainable and id(each) not in self._trained
        }
        self._learning, self._settled_at, self._due_at = 0, 0, 2

    def count(self, updates: int, lr: float) -> None:
        self._learning += updates * (lr > 0)

    @property
    def is_due(self) -> bool:
        return 0 < self._due_at <= self._learning

    def report(self, update: int, is_last: bool = False) -> None:
        if not self._due_at:
            return
        arrays, sums = _arrays(self._model), _gradient_sums(self._model.optimizer)
        idle = {
            name
            for name, (each, _) in self._watched.items()
            if sums.get(id(each)) and not any(_local(arrays[id(x)]).any() for x in sums[id(each)])
        }
        trainable = {name: each for name, each in self._named.items() if each.trainable}
        if len(idle) == len(trainable):
            # Loss scaling has skipped every step so far, or the script's own step uses other optimizers.
            idle = set()
        for name, (each, first) in list(self._watched.items()):
            # Weight decay moves a weight that has no gradient.
            if name not in idle and _digest(arrays[id(each)]) != first:
                self._trained[id(each)] = each
                self._settled_at = self._learning
                del self._watched[name]
        resting = self._resting_models()
        trainable = {name: each for name, each in trainable.items() if id(each) not in resting}
        # A lone bias drops out of a difference of scores, as in a reward model.
        waiting = [
            n for n in self._watched if n in trainable and not (n.endswith("bias") and trainable[n].shape == (1,))
        ]
        is_sure = is_last or self._learning >= _PATIENCE
        stuck = [name for name in waiting if not (is_sure and name in idle)]
        send(
            "Parameters",
            update=update,
            trainable=sum(math.prod(each.shape) for each in trainable.values()),
            frozen=[name for name in self._named if name not in trainable][:_MAX_NAMES],
            dtypes={"parameters": sorted({str(each.dtype) for each in trainable.values()})},
            optimizers=int(self._is_standard),
            learning_updates=self._learning,
            settled_for=self._learning - self._settled_at,
            no_gradient=[name for name in waiting if name not in stuck][:_MAX_NAMES],
            stuck=dict.fromkeys(stuck[:_MAX_NAMES], "no gradient reaches them, or their updates round to nothing"),
        )
        self._due_at = 2 * max(self._learning, 1) if waiting else 0

    def _resting_models(self) -> set[int]:
        """A step of the script's own may leave a whole inner model as it is, such as a teacher."""
        if self._is_standard:
            return set()
        inner = [each for each in self._model._flatten_layers(include_self=False) if hasattr(each, "fit")]
        groups = [set(map(id, each.trainable_weights)) for each in inner]
        return {key for group in groups if self._trained and group.isdisjoint(self._trained) for key in group}
