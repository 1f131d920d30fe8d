"""Runs a piece of work on Ray, connecting before it and disconnecting after."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import TypeVar

from farm.backends.ray.connection import connected
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.model.plan import Plan

T = TypeVar("T")


def run_on_ray(plan: Plan, options: Options, work: Callable[[Cluster], Awaitable[T]]) -> T:
    environment = dict(os.environ)

    async def with_cluster(shares_folder: bool) -> T:
        # Ray reads some settings when it is imported, so nothing may import it before `connected` has made them.
        from farm.backends.ray.cluster import RayCluster

        with closing(RayCluster(options, environment, shares_folder)) as cluster:
            return await work(cluster)

    def session() -> T:
        with connected(options, plan) as shares_folder:
            return asyncio.run(with_cluster(shares_folder))

    # Off the main thread, Ray and asyncio leave the caller's signal handlers and event loop alone.
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(session)
        try:
            return running.result()
        finally:
            # After Ctrl-C, even a second one, the session must stop its jobs and its Ray before the caller goes on.
            while not running.done():
                options.interruption.request("interrupted")
                with suppress(KeyboardInterrupt):
                    wait([running])
