"""What the sweeps of one command share: the monitor and the pool of runners."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.backends.ray.autoscaler import node_types
from farm.backends.ray.pool import Pool
from farm.driver.options import Options
from farm.judging.monitor import Monitor

_MonitorActor: Any = ray.remote(Monitor)


@dataclass(frozen=True)
class Cluster:
    monitor: Any
    pool: Pool
    own_node: str
    environment: dict[str, str]
    """The user's, from before Ray changed it."""


def start_monitor() -> Any:
    # Beside the driver, so that no lost worker takes it along.
    beside = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_restarts": -1, "scheduling_strategy": beside, "enable_task_events": False}
    return _MonitorActor.options(**options).remote()


@asynccontextmanager
async def open_cluster(options: Options, environment: dict[str, str]) -> AsyncIterator[Cluster]:
    monitor, pool = start_monitor(), Pool(options.wait_for_nodes, node_types() if options.address else [])
    try:
        yield Cluster(monitor, pool, ray.get_runtime_context().get_node_id(), environment)
    finally:
        pool.close()
        ray.kill(monitor)
