"""The stand-in's tests on a real GPU, and the cost of watching there. `make test-gpu` runs these."""

import json
from statistics import median

import pytest
import torch

from farm.api import run
from tests.probe.test_stand_in_gpu import *  # noqa: F403
from tests.probe.test_stand_in_gpu import MIB, PROGRAM, Runs

ROUNDS = 3


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.exit(f"these tests need a GPU, and torch {torch.__version__} finds none", returncode=1)


@pytest.fixture(scope="module")
def runs(gpu, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("cuda"), "cuda")


def measure(folder, device, width, rounds=ROUNDS):
    """Runs the farm on a job with the probe and without, in turns. Returns the median figures of each."""
    command = f"python {PROGRAM.with_name('cost.py')} {device} {width}"
    stages = [
        {"name": f"{name}{number}", "kind": "train", "run": f"{command} {folder}/{name}", "probe": name == "watched"}
        for number in range(rounds)
        for name in ("watched", "bare")
    ]
    job = {"name": "cost", "resources": {"gpus": int(device == "cuda")}, "stages": stages}
    (folder / "suite.yaml").write_text(json.dumps({"jobs": [job]}))
    result = run(folder / "suite.yaml")
    assert result.status == "passed", [stage.findings for _, stage in result.all_stages()]
    rows = [list(map(json.loads, (folder / name).read_text().splitlines())) for name in ("watched", "bare")]
    return [{key: median(row[key] for row in each) for key in each[0]} for each in rows]


def describe(watched, bare):
    return (
        f"a step takes {watched['step'] * 1000:.2f} ms with the probe and {bare['step'] * 1000:.2f} ms without "
        f"({watched['step'] / bare['step'] - 1:+.1%}); the first 40 take {watched['start'] - bare['start']:+.2f} s; "
        f"the peak of GPU memory is {(watched['peak'] - bare['peak']) / MIB:+.1f} MiB"
    )


def test_the_cost_of_watching(tmp_path, capsys):
    watched, bare = measure(tmp_path, "cuda", 768)
    with capsys.disabled():
        print(f"\nOn {torch.cuda.get_device_name()}, {describe(watched, bare)}")
    assert watched["peak"] - bare["peak"] < bare["parameter"]
