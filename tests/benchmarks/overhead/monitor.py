"""How much one monitor can judge."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ray

from farm.backends.ray.cluster import start_monitor
from farm.events.codec import encode
from farm.model.context import Baseline, Context
from farm.util.event_socket import EventSocket
from tests.benchmarks.overhead.figures import percentile, row
from tests.benchmarks.overhead.sweeps import notes, trial
from tests.benchmarks.overhead.tuning import run_trials
from tests.helpers.judging import falling, judge, steps

STREAMS, RECORDS, BATCH = 64, 2000, 100


def records(seed, count=RECORDS):
    events = steps(
        loss=falling(count, 0.02, seed), grad_norm=falling(count, 0.05, -seed), lr=[0.001] * count, source="report"
    )
    return [replace(event, time=event.step / 10) for event in events]


def context(count=RECORDS):
    return pickle.dumps(Context(baseline=Baseline.of([judge(records(seed, count)).trace for seed in range(1, 11)])))


def open_streams(monitor, keys, first, opening):
    """The first batch sets a stage's baseline up, once in its life. The rest go by the event socket, as a runner's do."""
    ray.get([monitor.handle.ingest.remote(key, 0, 0, first, opening) for key in keys])
    return [EventSocket(ticket) for ticket in ray.get([monitor.handle.event_socket.remote(key, 0) for key in keys])]


def judged_rate(monitor, batches, opening, round_):
    def rest(event_socket):
        offset = len(batches[0])
        for batch in batches[1:]:
            offset, order = event_socket.ingest(offset, batch)
            assert order is None
        assert offset == sum(map(len, batches))
        event_socket.close()

    sockets = open_streams(monitor, [f"{round_}/{number}" for number in range(STREAMS)], batches[0], opening)
    began = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as threads:
        list(threads.map(rest, sockets))
    return STREAMS * (RECORDS - BATCH) / (time.perf_counter() - began)


def throughput(folder):
    events, opening = records(11), context()
    groups = [events[start : start + BATCH] for start in range(0, RECORDS, BATCH)]
    monitor = start_monitor()
    ours = [judged_rate(monitor, list(map(encode, groups)), opening, round_) for round_ in range(5)]
    run_trials(folder, trial("flood", "tune"), 8)
    stamps = sorted(notes(folder, "tune"))[400:-400]
    row(
        "records a second, 64 streams",
        ours,
        "Tune, 8 trials",
        [len(stamps) / (stamps[-1] - stamps[0])],
        "target: at least 100",
    )


def thousand_stages(folder, stages=1000, seconds=20):
    """Each stream behaves as a runner does: one call in flight, with all that has come since the last."""
    lines = [encode([each]) for each in records(11, 10 * seconds)]
    opening, monitor, delays = context(10 * seconds), start_monitor(), []
    sockets = open_streams(monitor, [str(number) for number in range(stages)], lines[0], opening)
    began = time.monotonic() + 1

    def stream(number):
        sent, offset, start = 1, len(lines[0]), began + number / stages / 10
        while sent < len(lines):
            time.sleep(max(start + sent / 10 - time.monotonic(), 0))
            due = max(int((time.monotonic() - start) * 10) + 1, sent + 1)
            offset, order = sockets[number].ingest(offset, b"".join(lines[sent:due]))
            assert order is None
            delays.append(time.monotonic() - start - sent / 10)
            sent = due

    with ThreadPoolExecutor(stages) as threads:
        list(threads.map(stream, range(stages)))
    rate = stages * len(lines) / (time.monotonic() - began)
    print(
        f"1,000 stages at 10 records a second\n    {rate:,.0f} records a second; judged within {percentile(delays, 0.95):.2f} s (95th percentile)"
    )
