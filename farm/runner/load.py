"""Measures a stage's CPU use, the use by other processes, and how long the stage waited for a core."""

import os
import time
from contextlib import suppress

import psutil

from farm.events import Tick

_MAX_THREADS = 512


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq + times.steal)


def oom_kills() -> int:
    with suppress(OSError), open("/proc/vmstat") as file:
        return next((int(line.split()[1]) for line in file if line.startswith("oom_kill ")), 0)
    return 0


class LoadMeter:
    def __init__(self) -> None:
        self._time, self._node = time.monotonic(), _busy_seconds()
        self._threads: dict[str, tuple[int, int]] = {}

    def tick(self, pids: list[int]) -> Tick:
        threads: dict[str, tuple[int, int]] = {}
        for pid in pids:
            with suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task")[: max(_MAX_THREADS - len(threads), 1)]:
                    with open(f"/proc/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
                        ran, waited, _ = file.read(100).split()
                    threads[thread] = int(ran), int(waited)
        now, node, cores = time.monotonic(), _busy_seconds(), os.cpu_count() or 1
        elapsed = max(now - self._time, 1e-3)
        used, waiting = (
            sum(max(times[part] - self._threads.get(name, (0, 0))[part], 0) for name, times in threads.items())
            / (1e9 * elapsed)
            for part in (0, 1)
        )
        others = max((node - self._node) / elapsed - used, 0)
        self._time, self._node, self._threads = now, node, threads
        return Tick(cores=cores, used=round(used, 3), others=round(others, 3), waiting=round(waiting, 3))
