"""A placement group with one runner actor in each bundle. One stage runs on it at a time."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from farm.backends.ray.actors import RayActor, this_node
from farm.backends.ray.health import RayDied, ask_ray, tell_ray
from farm.backends.ray.nodes import Node, bundle
from farm.model.plan import Resources
from farm.runner.runner import Runner

_RunnerActor: Any = ray.remote(Runner)


class RayWorkerGroup:
    def __init__(self, shape: Resources, nodes: list[Node], pin: bool) -> None:
        self.shape, self.amounts = shape, bundle(shape)
        self.nodes = [node.id for node in nodes]
        """The ids of its nodes. Until it has started, these are the nodes that were chosen for it."""
        self.since = time.monotonic()
        self.placed = self.started = False
        self.runners: list[RayActor] = []
        self.machines: dict[str, str] = {}
        """The processor architecture of each node."""
        selectors = [{"ray.io/node-id": node.id} if node.real else {} for node in nodes]
        self._group = ask_ray(
            placement_group,
            [self.amounts] * shape.nodes,
            strategy="STRICT_SPREAD" if shape.nodes > 1 else "PACK",
            bundle_label_selector=selectors if pin and any(selectors) else None,
        )

    async def start(self) -> None:
        self.runners = [self._start_runner(index) for index in range(self.shape.nodes)]
        found = await asyncio.gather(*(runner.call_async("node") for runner in self.runners))
        self.nodes, self.machines = [node.id for node in found], {node.id: node.machine for node in found}
        self.started, self.since = True, time.monotonic()

    def _start_runner(self, bundle_index: int) -> RayActor:
        actor = _RunnerActor.options(
            num_cpus=self.shape.cpus,
            num_gpus=self.shape.gpus,
            max_concurrency=4,
            enable_task_events=False,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle_index),
        )
        return RayActor("runner", ask_ray(actor.remote, this_node))

    def is_placed(self) -> bool:
        with suppress(RayDied):
            self.placed = self.placed or ask_ray(ray.util.placement_group_table, self._group).get("state") == "CREATED"
        return self.placed

    def remove(self) -> None:
        for runner in self.runners:
            tell_ray(ray.kill, runner.handle)
        tell_ray(remove_placement_group, self._group)
