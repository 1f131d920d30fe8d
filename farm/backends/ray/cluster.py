"""The driver's `Cluster`, on a Ray that this process is connected to."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.backends.ray.actors import RayActor, fetch_object
from farm.backends.ray.autoscaler import node_types
from farm.backends.ray.health import HealthWatch, ask_ray, tell_ray
from farm.backends.ray.pool import RayPool
from farm.driver.options import Options
from farm.judging.monitor import Monitor

_MonitorActor: Any = ray.remote(Monitor)
_GCS_RESTART_SECONDS = 30.0


def start_monitor() -> RayActor:
    # The monitor runs on the driver's node, so that losing a worker node cannot take it along.
    beside = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = _MonitorActor.options(num_cpus=0, max_restarts=-1, scheduling_strategy=beside, enable_task_events=False)
    # The event socket is not encrypted, so a cluster that asks for TLS keeps to Ray's own calls.
    encrypted = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    return RayActor("monitor", actor.remote(None if encrypted else ray.util.get_node_ip_address()))


class RayCluster:
    def __init__(self, options: Options, environment: dict[str, str], shares_folder: bool) -> None:
        self._health = HealthWatch(_GCS_RESTART_SECONDS if options.address else 0)
        try:
            self.monitor = ask_ray(start_monitor)
            types = ask_ray(node_types) if options.address else []
            job = options.allocation.job if options.allocation and not options.address else None
            self.pool = RayPool(options.wait_for_nodes, types, embedded=not options.address, job=job)
        except BaseException:
            self._health.close()
            raise
        self.own_node: str = ray.get_runtime_context().get_node_id()
        self.environment, self.shares_folder = environment, shares_folder

    def close(self) -> None:
        with closing(self._health):
            self.pool.close()
            tell_ray(ray.kill, self.monitor.handle)

    def failure(self) -> str:
        return self._health.failure()

    def share(self, data: bytes) -> Callable[[], bytes]:
        return partial(fetch_object, ask_ray(ray.put, data))

    def set_value(self, key: str, value: str) -> None:
        ask_ray(internal_kv._internal_kv_put, f"regression-farm/{key}", value, overwrite=True)

    def get_value(self, key: str) -> str:
        return (ask_ray(internal_kv._internal_kv_get, f"regression-farm/{key}") or b"").decode()
