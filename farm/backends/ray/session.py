"""Runs a piece of work on Ray, connecting before it and disconnecting after."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from farm.backends.ray.connection import connected
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.model.plan import Plan

T = TypeVar("T")


def run_on_ray(plan: Plan, options: Options, work: Callable[[Cluster], Awaitable[T]]) -> T:
    environment = dict(os.environ)

    async def with_cluster() -> T:
        # Ray reads some settings when it is imported, so nothing may import it before `connected` has made them.
        from farm.backends.ray.cluster import RayCluster

        with closing(RayCluster(options, environment)) as cluster:
            return await work(cluster)

    def session() -> T:
        with connected(options, plan):
            return asyncio.run(with_cluster())

    # Off the main thread, Ray and asyncio leave the caller's signal handlers and event loop alone.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(session).result()
        except BaseException:
            # After Ctrl-C the session is still running, and leaving this block waits until it has stopped its jobs.
            options.interruption.request("interrupted")
            raise
