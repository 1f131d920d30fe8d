"""Connects to Ray for the length of one command, and turns Ctrl-C and SIGTERM into a request to stop."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

from farm.backends.ray.connection import connected
from farm.driver.options import Options
from farm.model.plan import Plan
from farm.runner.masking import MIN_LENGTH
from farm.util.errors import InputError

if TYPE_CHECKING:
    from farm.backends.ray.cluster import Cluster

T = TypeVar("T")


class Interruption:
    def __init__(self) -> None:
        self.reason = ""
        self.listeners: list[Callable[[str], None]] = []

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        for listener in list(self.listeners):
            listener(self.reason)


def expect_secrets(plan: Plan) -> None:
    for name in {name: None for job in plan.jobs for name in job.secrets}:
        if not os.environ.get(name):
            raise InputError(f"the suite names the secret {name}, which is not set in this environment")
        if len(os.environ[name]) < MIN_LENGTH:
            raise InputError(f"the secret {name} has under {MIN_LENGTH} characters, too few to mask; put it in `env`")


def in_session(plan: Plan, options: Options, work: Callable[[Cluster, Interruption], Awaitable[T]]) -> T:
    environment, interruption = dict(os.environ), Interruption()
    on_main = threading.current_thread() is threading.main_thread()
    # Under nohup, a hang-up stays ignored.
    hang_up = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN else []
    caught = [signal.SIGINT, signal.SIGTERM, *hang_up] if on_main else []

    def note(number: int, frame: object = None) -> None:
        interruption.request(f"interrupted by {signal.Signals(number).name}")

    async def main() -> T:
        from farm.backends.ray.cluster import open_cluster

        for number in caught:
            asyncio.get_running_loop().add_signal_handler(number, note, number)
        async with open_cluster(options, environment) as cluster:
            return await work(cluster, interruption)

    with ExitStack() as stack:
        for number in caught:
            stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        try:
            stack.enter_context(connected(options, plan))
        except SystemExit:
            # Ray's own handler, for a SIGTERM that came while it started.
            raise KeyboardInterrupt from None
        try:
            return asyncio.run(main())
        finally:
            interruption.listeners.clear()
            for number in caught:
                signal.signal(number, note)
