"""The parts that need no Ray."""

import math
import os
import random
import subprocess
import sys
import time
from contextlib import closing

from farm.history.store import History
from farm.reports.status_history import read_status_history
from tests.benchmarks.overhead.figures import row
from tests.helpers.commands import FARM
from tests.history.writer import KEY, store

MONITOR = """
import math, pickle, sys
from farm.model.context import Context
from farm.events import Metrics
from farm.events.codec import encode
from farm.judging.monitor import Monitor
monitor, offset, count = Monitor(), 0, int(sys.argv[1])
for start in range(0, count, 100):
    batch = [Metrics(step=n, values={"loss": 1 + math.exp(-n / count), "grad_norm": 1.0}) for n in range(start, start + 100)]
    offset, order = monitor.ingest("", 0, offset, encode(batch), pickle.dumps(Context()))
    assert order is None
"""


def timed(*words):
    """Seconds, and the peak of memory in MB."""
    began = time.perf_counter()
    measured = ["/bin/sh", "-c", 'exec "$@"', "sh", *map(str, words)]
    with subprocess.Popen(measured, stdout=subprocess.DEVNULL) as process:
        peak = 0
        while not (ended := os.waitpid(process.pid, os.WNOHANG))[0]:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            time.sleep(0.002 + (time.perf_counter() - began) / 200)
    assert ended[1] == 0, words
    return time.perf_counter() - began, peak / 1000


def write_log(path, size):
    chance, steps = random.Random(0), size // 950
    words = ["loading", "shard", "prefetch", "worker", "cache", "bucket", "allreduce", "tokenizer", "flush", "queue"]
    with open(path, "w") as log:
        for step in range(1, steps + 1):
            stamp = f"2026-01-05 02:{step // 60 % 60:02}:{step % 60:02},{step % 1000:03} INFO"
            for _ in range(9):
                log.write(
                    f"{stamp} data/loader.py:{chance.randrange(999)} {chance.choice(words)} {chance.choice(words)} finished, {chance.randrange(10**6)} items in the pipeline\n"
                )
            loss = 1 + 3 * math.exp(-4 * step / steps) + chance.gauss(0, 0.02)
            log.write(
                f"{stamp} train.py:88 step={step} loss={loss:.4f} grad_norm={chance.uniform(0.5, 1.5):.4f} lr=3.00e-04\n"
            )


def start_up(folder):
    write_log(folder / "short.log", 50_000)
    commands = ([FARM, "--help"], [FARM, "check", folder / "short.log"], [sys.executable, "-c", "import ray"])
    help_, check, ray = zip(*([timed(*command)[0] for command in commands] for _ in range(9)), strict=True)
    row("farm --help", help_, "import ray", ray, "target: under 1", "ms", 1000)
    row("farm check on a short log", check, "import ray", ray, "target: under 1", "ms", 1000)


def large_log(folder):
    measured = []
    for size in (20_000_000, 200_000_000):
        write_log(log := folder / "large.log", size)
        measured.append([timed(FARM, "check", log) for _ in range(3)])
        log.unlink()
    small, large = measured
    row("farm check on 200 MB", [x for x, _ in large], "a tenth", [x for x, _ in small], "target: at most 12", "s")
    row("its memory", [x for _, x in large], "a tenth", [x for _, x in small], "target: no growth", "MB")


def many_steps(folder):
    few, many = ([timed(sys.executable, "-c", MONITOR, count) for _ in range(3)] for count in (100_000, 1_000_000))
    row(
        "a million steps through the monitor",
        [x for x, _ in many],
        "a tenth",
        [x for x, _ in few],
        "target: at most 12",
        "s",
    )
    row("its memory", [x for _, x in many], "a tenth", [x for _, x in few], "target: no growth", "MB")


def many_runs(folder):
    def what_a_run_reads():
        began = time.perf_counter()
        with closing(History(str(folder / "history.db"))) as opened:
            (
                read_status_history(opened, KEY.suite),
                opened.durations(KEY.suite, [(KEY.job, KEY.stage)]),
                opened.look_up_baseline(KEY),
            )
        return time.perf_counter() - began

    history, reads, writes = History(str(folder / "history.db")), [], [0.0]
    for count in (1000, 9000):
        began = time.perf_counter()
        for level in range(count):
            store(history, level)
        writes.append(writes[-1] + time.perf_counter() - began)
        reads.append([what_a_run_reads() for _ in range(15)])
    row("storing 10,000 runs", writes[2:], "a tenth", writes[1:2], "target: at most 12", "s")
    row("start-up with 10,000 stored runs", reads[1], "a tenth", reads[0], "target: no growth", "ms", 1000)
