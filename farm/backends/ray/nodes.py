"""The cluster's nodes, those that an autoscaler could add, and what fits on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ray
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

from farm.backends.ray.health import ask_ray
from farm.model.plan import Resources
from farm.util.text import plural, show_bytes, show_names

ACCELERATOR = "accelerator_type:"
EPSILON = 1e-6
SILENT_NODE = "it stopped answering Ray's health checks, so its raylet was killed, or it was paused or cut off"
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


def fits(amounts: Mapping[str, float], free: Mapping[str, float]) -> bool:
    return all(free.get(name, 0) + EPSILON >= amount for name, amount in amounts.items())


def list_nodes(types: Iterable[NodeType]) -> list[Node]:
    """The living nodes, and stand-ins for the nodes that the autoscaler could add."""
    nodes = [Node(each["NodeID"], each["Resources"]) for each in ask_ray(ray.nodes) if each["Alive"]]
    sizes = [_size(node.resources) for node in nodes if "node:__internal_head__" not in node.resources]
    for index, kind in enumerate(types):
        # A node's memory is unknown until it runs, so any amount is assumed to fit.
        resources = {"memory": float(1 << 50)} | kind.resources
        room = min(kind.most - sizes.count(_size(resources)), 256)
        nodes += [Node(f"possible-{index}-{number}", resources, real=False) for number in range(room)]
    return nodes


def lost_nodes() -> str:
    """Names the nodes that have died unexpectedly, which an autoscaler's idle ones have not."""
    dead = [each for each in ask_ray(ray.nodes) if each["DeathReason"] == NodeDeathInfo.UNEXPECTED_TERMINATION]
    if not dead:
        return ""
    why = dead[-1]["DeathReasonMessage"]
    names = show_names(f"{each['NodeManagerHostname']}/{each['NodeID'][:6]}" for each in dead)
    return f"node {names} was lost: {SILENT_NODE if 'health check' in why else why.strip()}"


def _size(resources: Amounts) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)


def shortage(resources: Resources, nodes: Iterable[Node], embedded: bool = False) -> str | None:
    """Why a stage does not fit on these nodes even when they are empty, or None if it does."""
    amounts, nodes = bundle(resources), list(nodes)
    fitting = sum(fits(amounts, node.resources) for node in nodes)
    if fitting >= resources.nodes:
        return None
    if fitting:
        return f"it needs {resources}, and the cluster has {plural(fitting, 'such node')}"
    for name, amount in amounts.items():
        most = max((node.resources.get(name, 0) for node in nodes), default=0)
        if most + EPSILON >= amount:
            continue
        if name.startswith(ACCELERATOR):
            kinds = sorted({node.accelerator for node in nodes if node.accelerator})
            return f"it needs accelerator {resources.accelerator}, and the cluster has {', '.join(kinds) or 'none'}"
        if name == "memory":
            return f"it needs {show_bytes(amount)} of memory, and no node has more than {show_bytes(most)}"
        advice = " (see --cpu and --num-gpus)" if name == "GPU" else " (see --num-cpus)"
        return f"it needs {plural(amount, name)}, and no node has more than {most:g}{advice * embedded}"
    return f"it needs {resources}, and no one node has all of that"
