"""Stores made-up runs. As a program: writer.py WHERE COUNT, printing each id once it is stored."""

import sys

from farm.history.records import StageKey
from farm.history.store import History
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.result import RunResult, StageResult

KEY = StageKey(suite="s", job="it's; a job", stage="train", hardware="A100 GPU", run="python x", processes=1, gpus=1)


def store(history, level, status="passed", key=KEY):
    run = RunResult(suite=key.suite)
    history.start_run(run)
    trace = Trace(curves={"loss": Curve(list(range(50)), [float(level)] * 50)}, leads={"loss": "loss"})
    history.record(run.run, key, StageResult(name="train", status=status), trace, {"torch": str(level)}, 1.0)
    return run.run


if __name__ == "__main__":
    opened = History(sys.argv[1])
    for number in range(int(sys.argv[2])):
        print(store(opened, number), flush=True)
