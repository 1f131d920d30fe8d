"""The driver's `Cluster`, on a Ray that this process is connected to."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.backends.ray.actors import RayActor, fetch_object
from farm.backends.ray.autoscaler import node_types
from farm.backends.ray.pool import RayPool
from farm.driver.options import Options
from farm.judging.monitor import Monitor

_MonitorActor: Any = ray.remote(Monitor)


def start_monitor() -> RayActor:
    # The monitor runs on the driver's node, so that losing a worker node cannot take it along.
    beside = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = _MonitorActor.options(num_cpus=0, max_restarts=-1, scheduling_strategy=beside, enable_task_events=False)
    # The event socket is not encrypted, so a cluster that asks for TLS keeps to Ray's own calls.
    encrypted = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    return RayActor("monitor", actor.remote(None if encrypted else ray.util.get_node_ip_address()))


class RayCluster:
    def __init__(self, options: Options, environment: dict[str, str]) -> None:
        self.monitor = start_monitor()
        self.pool = RayPool(options.wait_for_nodes, node_types() if options.address else [])
        self.own_node: str = ray.get_runtime_context().get_node_id()
        self.environment = environment

    def close(self) -> None:
        self.pool.close()
        ray.kill(self.monitor.handle)

    def share(self, data: bytes) -> Callable[[], bytes]:
        return partial(fetch_object, ray.put(data))

    def set_value(self, key: str, value: str) -> None:
        internal_kv._internal_kv_put(f"regression-farm/{key}", value, overwrite=True)

    def get_value(self, key: str) -> str:
        return (internal_kv._internal_kv_get(f"regression-farm/{key}") or b"").decode()
