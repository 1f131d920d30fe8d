"""Follows the suite's `seed`. Each generator is seeded as the job imports it, so a script's own seeding comes later."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .hooks import Hook
from .imports import when_imported

_HOOK = Hook("seed")
_CHILD_KEY = "farm_seed"


def seed_process(seed: int) -> None:
    if not _HOOK.run(_is_part_of_ray):
        _HOOK.run(_Seeder(_seed_of_rank(seed)).attach)


def _is_part_of_ray() -> bool:
    """Ray hands work to whichever worker is free, so its workers have no numbers by which to tell their seeds apart."""
    with open("/proc/self/cmdline", "rb") as file:
        return any(b"/ray/" in word and word.endswith(b".py") for word in file.read().split(b"\0")[1:4])


def _derived(*parts: object) -> int:
    """A sum would give rank 1 under seed 0 the numbers of rank 0 under seed 1."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


def _seed_of_rank(seed: int) -> int:
    """Unseeded ranks draw different batches, and must go on doing so. Lightning's launcher sets no RANK."""
    for names in (("RANK",), ("OMPI_COMM_WORLD_RANK",), ("NODE_RANK", "LOCAL_RANK")):
        numbers = [os.environ.get(name, "") for name in names]
        if any(numbers):
            return _derived(seed, "rank", *numbers) if any(number.strip("0") for number in numbers) else seed
    return seed


class _Seeder:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._children = self._generators = 0

    def attach(self) -> None:
        steps: dict[str, Callable[[Any], object]] = {
            "random": self._seed_python,
            "numpy.random": self._seed_numpy,
            "torch": lambda torch: torch.manual_seed(self._seed),
            "multiprocessing.spawn": self._follow_spawns,
        }
        os.register_at_fork(before=self._count_child, after_in_child=lambda: self._become(self._seed_of_child()))
        for name, step in steps.items():
            when_imported(name, functools.partial(_HOOK.run, step))

    def _count_child(self) -> None:
        self._children += 1

    def _seed_of_child(self) -> int:
        return _derived(self._seed, "child", self._children)

    def _become(self, seed: int) -> None:
        self._seed, self._children, self._generators = seed, 0, 0

    def _seed_python(self, random: Any) -> None:
        random.seed(self._seed)
        # Python seeds a forked child from the system. NumPy's and torch's states are inherited, as without the farm.
        os.register_at_fork(after_in_child=lambda: random.seed(self._seed))

    def _seed_numpy(self, random: Any) -> None:
        random.seed(self._seed)
        # This is where `default_rng()` gets its entropy if it is given no seed.
        random.bit_generator.randbits = self._entropy

    def _entropy(self, bits: int) -> int:
        self._generators += 1
        digest = hashlib.shake_256(repr((self._seed, self._generators)).encode()).digest(-(-bits // 8))
        return int.from_bytes(digest, "big")

    def _follow_spawns(self, spawn: Any) -> None:
        """The children of `mp.spawn` start with no rank, so their parent gives each a seed of its own."""
        _HOOK.after(spawn, "get_preparation_data", self._give_seed)
        _HOOK.wrap(spawn, "prepare", self._take_seed)

    def _give_seed(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._count_child()
        data[_CHILD_KEY] = self._seed_of_child()

    def _take_seed(self, prepare: Callable[..., Any], data: dict[str, Any]) -> Any:
        # `prepare` imports the script, whose own seeding must come after this.
        if _CHILD_KEY in data:
            self._become(data[_CHILD_KEY])
            _HOOK.run(self._seed_again)
        return prepare(data)

    def _seed_again(self) -> None:
        for name, method in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
            if name in sys.modules:
                getattr(sys.modules[name], method)(self._seed)
