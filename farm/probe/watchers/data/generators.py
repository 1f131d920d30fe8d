"""Finds the random number generators that a dataset can reach, and tells whether one has been drawn from."""

from __future__ import annotations

import functools
import itertools
import random
import sys
import zlib
from collections import deque
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ... import sources
from . import hashes

_MAX_OBJECTS, _MAX_ITEMS, _MAX_DEPTH = 2000, 64, 6
# A Mersenne Twister replaces its words after this many draws, and is followed through this many replacements.
_WORDS, _MAX_TWISTS = 624, 500
_PLAIN = (str, bytes, int, float, type, ModuleType, torch.Tensor)


def _numpy(name: str) -> Any:
    return getattr(sys.modules.get("numpy.random"), name, ())


def reachable(roots: dict[str, Any]) -> dict[str, Any]:
    """The global generators and those that the roots hold, or that their code names, by a name for each."""
    found = {"torch's global generator": torch.default_generator, "Python's global generator": vars(random)["_inst"]}
    if _numpy("mtrand"):
        found["NumPy's global generator"] = _numpy("mtrand")._rand
    kinds = (torch.Generator, random.Random, _numpy("RandomState"), _numpy("Generator"))
    seen = set(map(id, found.values()))
    queue = deque((name, value, 0) for name, value in roots.items())
    while queue and len(seen) < _MAX_OBJECTS:
        name, value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), (*_PLAIN, random.SystemRandom)):
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            found[name] = value
        elif depth < _MAX_DEPTH:
            queue += [(*each, depth + 1) for each in _parts(name, value)]
    return found


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        return [(f"{name}[{index}]", each) for index, each in enumerate(value[:_MAX_ITEMS])]
    if kind is dict:
        # A dictionary's keys may be data.
        return [(f"{name}[...]", each) for each in itertools.islice(value.values(), _MAX_ITEMS)]
    if kind is functools.partial:
        return [(name, each) for each in (value.func, *value.args, *value.keywords.values())]
    if kind is MethodType:
        return [(name, value.__self__)]
    if kind is FunctionType:
        return _named_in(value) if sources.is_users(value.__code__.co_filename) else []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    parts = [(f"{name}.{key}", each) for key, each in itertools.islice(attributes.items(), _MAX_ITEMS)]
    return parts + [(f"{name}.{key}", each) for key, each in vars(kind).items() if not key.startswith("__doc")]


def _named_in(function: Any) -> list[tuple[str, Any]]:
    parts = [(name, function.__globals__[name]) for name in function.__code__.co_names if name in function.__globals__]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            parts.append((name, cell.cell_contents))
        except ValueError:
            continue
    return parts


def state_of(generator: Any) -> tuple[Any, ...]:
    """Its kind, what only seeding changes or else its words, and its position."""
    if isinstance(generator, torch.Generator):
        return "seeded", generator.initial_seed(), hashes.bytes_of(generator.get_state())
    if isinstance(generator, random.Random):
        words = random.Random.getstate(generator)[1]
        return "twister", words[:-1], words[-1]
    is_legacy = isinstance(generator, _numpy("RandomState"))
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    if state["bit_generator"] == "MT19937":
        return "twister", tuple(state["state"]["key"].tolist()), int(state["state"]["pos"])
    return "seeded", state["state"].get("inc"), repr(state)


def checksum(state: tuple[Any, ...]) -> int:
    return zlib.crc32(repr(state).encode())


def was_drawn_from(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    """False if the generator is untouched, or was seeded again, as by a dataset that has a seed for each sample."""
    if before == after or before[0] == "seeded":
        return bool(before != after and before[1] == after[1])
    copy = random.Random(0)
    copy.setstate((3, (*before[1], _WORDS), None))
    for _ in range(_MAX_TWISTS):
        if copy.getstate()[1][:-1] == after[1]:
            return True
        copy.getrandbits(32 * _WORDS)
    return False
