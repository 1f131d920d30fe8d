"""A placement group with a runner in each bundle: what one stage runs on."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from farm.backends.ray.actors import RayActor, this_node
from farm.backends.ray.nodes import Node, bundle
from farm.model.plan import Resources
from farm.runner.runner import Runner

_RunnerActor: Any = ray.remote(Runner)


class RayWorkerGroup:
    def __init__(self, shape: Resources, nodes: list[Node], pin: bool) -> None:
        self.shape, self.need = shape, bundle(shape)
        self.nodes = [node.id for node in nodes]
        """Until it is formed, where it is meant to go."""
        self.since = time.monotonic()
        self.placed = self.formed = False
        self.runners: list[RayActor] = []
        self.machines: dict[str, str] = {}
        """Each node's kind of processor."""
        selectors = [{"ray.io/node-id": node.id} if node.real else {} for node in nodes]
        self._group = placement_group(
            [self.need] * shape.nodes,
            strategy="STRICT_SPREAD" if shape.nodes > 1 else "PACK",
            bundle_label_selector=selectors if pin and any(selectors) else None,
        )

    async def form(self) -> None:
        self.runners = [self._start_runner(index) for index in range(self.shape.nodes)]
        found = await asyncio.gather(*(runner.call_async("node") for runner in self.runners))
        self.nodes, self.machines = [node.id for node in found], {node.id: node.machine for node in found}
        self.formed, self.since = True, time.monotonic()

    def _start_runner(self, bundle_index: int) -> RayActor:
        actor = _RunnerActor.options(
            num_cpus=self.shape.cpus,
            num_gpus=self.shape.gpus,
            max_concurrency=4,
            enable_task_events=False,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle_index),
        )
        return RayActor("runner", actor.remote(this_node))

    def is_placed(self) -> bool:
        self.placed = self.placed or ray.util.placement_group_table(self._group).get("state") == "CREATED"
        return self.placed

    def disband(self) -> None:
        for runner in self.runners:
            ray.kill(runner.handle)
        remove_placement_group(self._group)
