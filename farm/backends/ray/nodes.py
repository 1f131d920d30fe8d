"""The cluster's nodes, those that an autoscaler could add, and what fits on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ray

from farm.model.plan import Resources
from farm.util.text import plural, show_bytes

ACCELERATOR = "accelerator_type:"
EPSILON = 1e-6
Amounts = dict[str, float]


@dataclass(frozen=True)
class Node:
    id: str
    resources: Amounts
    real: bool = True

    @property
    def accelerator(self) -> str | None:
        return next((name.removeprefix(ACCELERATOR) for name in self.resources if name.startswith(ACCELERATOR)), None)


@dataclass(frozen=True)
class NodeType:
    resources: Amounts
    most: int


def bundle(resources: Resources) -> Amounts:
    amounts = {"CPU": resources.cpus, "GPU": resources.gpus, "memory": resources.memory}
    if resources.accelerator:
        amounts[ACCELERATOR + resources.accelerator] = 0.001
    return {name: float(amount) for name, amount in amounts.items() if amount}


def fits(need: Mapping[str, float], free: Mapping[str, float]) -> bool:
    return all(free.get(name, 0) + EPSILON >= amount for name, amount in need.items())


def survey(types: Iterable[NodeType]) -> list[Node]:
    """The living nodes, and those that could be added."""
    nodes = [Node(each["NodeID"], each["Resources"]) for each in ray.nodes() if each["Alive"]]
    sizes = [_size(node.resources) for node in nodes if "node:__internal_head__" not in node.resources]
    for index, kind in enumerate(types):
        # Ray learns a node's memory only once it runs.
        resources = {"memory": float(1 << 50)} | kind.resources
        room = min(kind.most - sizes.count(_size(resources)), 256)
        nodes += [Node(f"possible-{index}-{number}", resources, real=False) for number in range(room)]
    return nodes


def _size(resources: Amounts) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)


def shortage(resources: Resources, nodes: Iterable[Node]) -> str | None:
    """Why a stage can never fit, if it cannot."""
    need, nodes = bundle(resources), list(nodes)
    fitting = sum(fits(need, node.resources) for node in nodes)
    if fitting >= resources.nodes:
        return None
    if fitting:
        return f"it needs {resources}, and the cluster has {plural(fitting, 'such node')}"
    for name, amount in need.items():
        most = max((node.resources.get(name, 0) for node in nodes), default=0)
        if most + EPSILON >= amount:
            continue
        if name.startswith(ACCELERATOR):
            kinds = sorted({node.accelerator for node in nodes if node.accelerator})
            return f"it needs accelerator {resources.accelerator}, and the cluster has {', '.join(kinds) or 'none'}"
        if name == "memory":
            return f"it needs {show_bytes(amount)} of memory, and no node has more than {show_bytes(most)}"
        advice = " (see --cpu and --num-gpus)" if name == "GPU" else " (see --num-cpus)"
        return f"it needs {plural(amount, name)}, and no node has more than {most:g}{advice}"
    return f"it needs {resources}, and no one node has all of that"
