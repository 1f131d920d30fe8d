"""How the cost of `farm check` grows with a metric file, and how soon it refuses one that is past a limit."""

import json
import math
import resource
import subprocess

from tests.benchmarks.overhead.figures import row
from tests.benchmarks.overhead.files import timed
from tests.helpers.commands import FARM


def losses(count):
    return [(step, round(1 + math.exp(-4 * step / count), 5)) for step in range(1, count + 1)]


def wide(columns, rows=20):
    header = "step,loss" + "".join(f",m{number}" for number in range(columns - 2))
    return header + "".join(f"\n{step},{loss}" + ",0.5" * (columns - 2) for step, loss in losses(rows))


def long(rows):
    return "step,loss,lr" + "".join(f"\n{step},{loss},0.1" for step, loss in losses(rows))


def trainer_state(count):
    history = [
        {"epoch": step / count, "grad_norm": 1 + 1 / step, "learning_rate": 1e-3 / step, "loss": loss, "step": step}
        for step, loss in losses(count)
    ]
    return json.dumps({"global_step": count, "log_history": history}, indent=2)


def processor_seconds(path, text, status=0):
    """Unlike the time on the clock, this hardly depends on what else the machine is doing."""
    path.write_text(text)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert subprocess.run([FARM, "check", path], capture_output=True).returncode == status
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return [after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime]


def metric_files(folder):
    for title, make, size in (("10,000 columns", wide, 10_000), ("100,000 rows", long, 100_000)):
        large, small = (processor_seconds(folder / "a.csv", make(each)) for each in (size, size // 10))
        row(f"farm check on a CSV of {title}", large, "a tenth", small, "target: at most 12", "s of CPU")
    shortest = processor_seconds(folder / "a.csv", long(20))
    for title, name, text in (
        ("100,000 columns", "a.csv", wide(100_000, 2)),
        ("a row of 50 MB", "a.csv", "step,loss\n1," + "x" * 50_000_000),
        ("a JSON line of 50 MB", "a.jsonl", '{"a": "' + "x" * 50_000_000),
        ("JSON that is a million levels deep", "a.json", "[" * 1_000_000),
    ):
        refusal = processor_seconds(folder / name, text, 2)
        row(f"refusing {title}", refusal, "a file of 20 rows", shortest, "target: under 2 s", "s of CPU")
    peaks = []
    for count in (300_000, 30_000):
        size = (path := folder / "trainer_state.json").write_text(trainer_state(count))
        peaks.append((size, [timed(FARM, "check", path)[1]]))
    (size, large), (_, small) = peaks
    row(f"memory for a trainer_state.json of {size / 1e6:.0f} MB", large, "a tenth", small, "target: under 3", "MB")
