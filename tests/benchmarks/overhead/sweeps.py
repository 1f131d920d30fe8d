"""The parts that run sweeps."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

from farm.api import run
from tests.benchmarks.overhead import work
from tests.benchmarks.overhead.figures import percentile, row, spread
from tests.benchmarks.overhead.tuning import run_trials

WORK = Path(work.__file__)


def sweep(folder, *jobs, **options):
    (folder / "suite.yaml").write_text(json.dumps({"jobs": jobs}))
    return run(folder / "suite.yaml", **options)


def job(function, folder, name, count=1, before="", **resources):
    stage = {"kind": "train", "run": f"{before}exec python {WORK} {function} {folder} {name}"}
    return {"name": name, "matrix": {"n": list(range(count))}, "resources": resources, "stages": [stage]}


def trial(function, name):
    path = str(WORK)

    def trainable(config):
        import runpy
        import time

        from ray import tune

        functions = runpy.run_path(path)
        try:
            functions[function](config["folder"], name, lambda step, **metrics: tune.report(metrics))
        finally:
            functions["note"](config["folder"], f"{name}-gone", time.time())

    return trainable


def notes(folder, name, index=0):
    return [json.loads(line)[index] for line in (folder / name).read_text().splitlines()]


@contextlib.contextmanager
def bare_twin(folder):
    turns = [folder / f"turn{which}" for which in (True, False)]
    for turn in turns:
        turn.unlink(missing_ok=True)
        os.mkfifo(turn)
    words, env = [sys.executable, WORK, "train", folder, "bare"], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, env=env), open(turns[1], "r+b", buffering=0) as first:
        first.write(b"!")
        yield


def step_time(folder):
    for _ in range(5):
        with bare_twin(folder):
            assert sweep(folder, job("train", folder, "farm")).status == "passed"
    with bare_twin(folder):
        run_trials(folder, trial("train", "tune"), 1)
    ours, (*bare, last), (theirs,) = (notes(folder, name) for name in ("farm", "bare", "tune"))
    row("mean step, recording included", ours, "bare", bare, "target: at most 1.02", "ms", 1000)
    print(
        f"    pair by pair {spread([a / b for a, b in zip(ours, bare, strict=True)])}; under Tune {theirs / last:.3f}"
    )
    ours, (*bare, _) = (notes(folder, name, 1) for name in ("farm", "bare"))
    row("median step", ours, "bare", bare, "target: at most 1.02", "ms", 1000)


def report_call(folder):
    sweep(folder, job("calls", folder, "farm", 5, gpus=8))
    run_trials(folder, trial("calls", "tune"), 5, gpus=8)
    row("one report call", notes(folder, "farm"), "Tune", notes(folder, "tune"), "target: at most 0.005", "µs", 1e6)


@contextlib.contextmanager
def noting_deaths(folder, name):
    """Each stage writes its process's id to a pipe, and the kernel tells when that process is gone."""
    os.mkfifo(pipe := folder / f"{name}-pids")

    def watch():
        with open(pipe, "r+b", buffering=0) as pids:
            while pid := int(pids.readline()):
                select.select([descriptor := os.pidfd_open(pid)], [], [])
                work.note(folder, f"{name}-gone", time.time())
                os.close(descriptor)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield f"echo $$ > {pipe}; "
    pipe.write_text("0\n")
    watcher.join()


def stop_times(folder, name):
    pairs = zip(notes(folder, f"{name}-bad"), notes(folder, f"{name}-gone"), strict=False)
    return [end - start for start, end in pairs]


def stopping(folder):
    with noting_deaths(folder, "farm") as before:
        sweep(folder, job("goes_nan", folder, "farm", 30, before, gpus=8))
    run_trials(folder, trial("goes_nan", "tune"), 30, gpus=8)
    ours, theirs = (stop_times(folder, name) for name in ("farm", "tune"))
    row("bad value printed to process gone", ours, "Tune", theirs, "target: at most 5", "ms", 1000)

    with noting_deaths(folder, "loaded") as before:
        wait = f"until test $(cat {folder}/ready | wc -l) = 63; do sleep 1; done; "
        last = f"test ${{{{ matrix.n }}}} = 60 && touch {folder}/enough && exit; "
        sweep(
            folder,
            job("background", folder, "other", 63, cpus=0.1),
            job("goes_nan", folder, "loaded", 61, wait + last + before, gpus=8),
        )
    loaded = stop_times(folder, "loaded")
    print(
        f"the same stop beside 63 streams\n    {spread(loaded, 1000)} ms; 95th percentile {1000 * percentile(loaded, 0.95):.0f} ms (target: under 100)"
    )


def packing(folder):
    assert sweep(folder, job("steady", folder, "farm", 64, gpus=1)).status == "passed"
    run_trials(folder, trial("steady", "tune"), 64)
    ours, theirs = (max(notes(folder, name, 1)) - min(notes(folder, name)) for name in ("farm", "tune"))
    row("64 stages of 4 s on 8 GPUs, once", [ours], "Tune", [theirs], "target: at most 1", "s")
    print(f"    {ours / 32:.3f} times the ideal 32 s (target: at most 1.15)")
    starts = sorted(notes(folder, "farm"))
    print(f"    of which {starts[7] - starts[0]:.1f} s passed before Ray had started the eighth runner")


def many_jobs(folder):
    seconds = []
    for count in (200, 2000):
        began = time.perf_counter()
        jobs = {
            "name": f"of{count}",
            "matrix": {"n": list(range(count))},
            "stages": [{"kind": "command", "run": "true"}],
        }
        assert sweep(folder, jobs).status == "passed"
        seconds.append(time.perf_counter() - began)
    row("2,000 jobs, once", seconds[1:], "a tenth", seconds[:1], "target: at most 12", "s")
