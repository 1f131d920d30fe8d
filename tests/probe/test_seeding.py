import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import farm
from farm.history.records import StageKey
from farm.suite.loader import load_plan
from farm.util.errors import InputError

DRAW = "import random; print(random.random())"
CHILDREN = """
    import multiprocessing, random, sys

    if "own" in sys.argv:
        random.seed(3)

    def draw(answers):
        answers.put(random.random())

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        answers = context.SimpleQueue()
        for _ in range(2):
            (child := context.Process(target=draw, args=[answers])).start()
            child.join()
        print(random.random(), answers.get(), answers.get())
"""
LOADER = """
import json, sys
assert not sys.modules.keys() & {"numpy", "torch"}
import numpy, torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [numpy.random.rand(), numpy.random.default_rng().random(), torch.rand(1).item()]

first = [torch.initial_seed(), numpy.random.rand(), numpy.random.default_rng().random(), numpy.random.default_rng().random()]
loader = torch.utils.data.DataLoader(Noise(), batch_size=None, num_workers=2)
print(json.dumps([first, [value for epoch in range(2) for sample in loader for value in sample]]))
"""


def seeded(seed, *arguments, **variables):
    stage = {"probe": False, "seed": seed, "devices": [], "copy": None}
    env = {"FARM_STAGE": json.dumps(stage), "PYTHONPATH": str(Path(farm.__file__).with_name("probe") / "boot")}
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | env | variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and "farm:" not in done.stderr, done.stderr
    return done.stdout.strip()


def test_rank_zero_gets_the_seed_itself_and_no_two_ranks_or_seeds_draw_alike():
    first = str(random.Random(0).random())
    assert seeded(0, "-c", DRAW) == seeded(0, "-c", DRAW, RANK="0") == first
    second = seeded(0, "-c", DRAW, RANK="1")
    assert second == seeded(0, "-c", DRAW, RANK="1")
    assert (
        len({first, second, seeded(1, "-c", DRAW), seeded(0, "-c", DRAW, LOCAL_RANK="1"), seeded(None, "-c", DRAW)})
        == 5
    )


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_children_repeat_and_differ_from_each_other(write, method):
    script = write("children.py", CHILDREN)
    drawn = seeded(7, script, method)
    assert drawn == seeded(7, script, method) and len(set(drawn.split())) == 3


def test_a_scripts_own_seed_wins_in_spawned_children_too(write):
    assert set(seeded(7, write("children.py", CHILDREN), "spawn", "own").split()) == {str(random.Random(3).random())}


def test_numpy_torch_and_loader_workers():
    first, samples = json.loads(seeded(7, "-c", LOADER))
    assert first[:2] == [7, numpy.random.RandomState(7).rand()] and len({*first, *samples}) == 16
    assert float(seeded(7, "-c", "import numpy; print(numpy.random.default_rng().random())")) == first[2]


def test_the_key_reaches_the_command_with_the_probe_off_and_a_new_seed_starts_a_new_baseline(run_suite):
    suite = """
        jobs:
          - name: j
            probe: false
            seed: %s
            stages: [{kind: train, run: "python -c 'import os, random; print(os.getenv(\\"PYTHONHASHSEED\\"), random.random())'; python fake.py"}]
    """
    run_suite(suite % "false")
    ran = run_suite(suite % 7)
    assert ran.log("j").startswith(f"7 {random.Random(7).random()}\n")
    assert "the baseline starts afresh: the seed changed from none to 7" in ran["j"].notices


def test_what_inherits_a_seed(write):
    suite = """
        defaults: {seed: "${{ matrix.seed }}"}
        jobs:
          - name: j
            matrix: {seed: [0, 5]}
            stages:
              - {kind: train, run: x}
              - {kind: command, run: x, seed: false}
              - {kind: infer, run: x, outputs: y}
              - {kind: infer, name: twice, run: x, outputs: y, checks: {inference: {repeat: true}}}
              - {kind: infer, name: own, run: x, outputs: y, checks: {inference: {repeat: true}}, seed: 2}
    """
    jobs = load_plan(write("s.yaml", suite)).jobs
    assert [[stage.seed for stage in job.stages] for job in jobs] == [[0, None, 0, None, 2], [5, None, 5, None, 2]]
    assert "seed" not in json.loads(StageKey.of("s", jobs[0], jobs[0].stages[1], "CPU").identity)


@pytest.mark.parametrize("seed", ["-1", "1.5", "true", "random", "4294967296", "[1, 2]", "{a: 1}"])
def test_a_bad_seed_is_refused(write, seed):
    with pytest.raises(InputError, match=r"s.yaml:1: .*seed: expected a whole number from 0 to 4294967295"):
        load_plan(write("s.yaml", f"jobs: [{{name: j, seed: {seed}, stages: [{{kind: train, run: x}}]}}]"))
