import pytest

from farm.driver.options import Options
from farm.remote.sbatch import request
from farm.suite.loader import load_plan
from farm.util.errors import InputError
from tests.helpers.commands import farm

SUITE = """
    jobs:
      - {name: wide, resources: {nodes: 2, gpus: 0.5}, stages: [{kind: command, run: "true"}]}
      - {name: tall, resources: {cpus: 3, memory: 1GiB}, stages: [{kind: command, run: "true"}]}
"""


@pytest.fixture
def plan(write):
    return load_plan(write("suite.yaml", SUITE))


@pytest.mark.parametrize(
    ("nodes", "given", "env", "own"),
    [
        (None, "", {}, "--nodes=2 --mincpus=3 --gres=gpu:1 --mem=3072M"),
        (None, "--constraint=x --account a --mem-bind=local --gres-flags=x --wait-all-nodes=1", {}, "--nodes=2 --mincpus=3 --gres=gpu:1 --mem=3072M"),
        (4, "-c8 --gpus-per-node=4 --export ALL,A=1", {}, "--mem=3072M --nodes=4"),
        (None, "-N 3 --exclusive --mem-per-cpu=1G", {"SBATCH_GPUS_PER_NODE": "8"}, ""),
    ],
)  # fmt: skip
def test_what_the_user_leaves_open_is_sized_by_the_largest_stage(plan, nodes, given, env, own):
    assert request(plan, Options(), nodes, given.split(), env) == [*own.split(), *given.split()]


def test_logical_gpus_are_not_asked_for(plan):
    assert request(plan, Options(num_cpus=5, num_gpus=2), None, [], {}) == ["--nodes=2", "--mincpus=5", "--mem=3072M"]


@pytest.mark.parametrize("given", ["--array=1-3", "-a 1", "--wrap=x", "-W", "--requeue", "--export NONE"])
def test_options_that_would_lose_the_run_are_refused(plan, given):
    with pytest.raises(InputError, match="does not go with --slurm"):
        request(plan, Options(), None, ["-p", "main", *given.split()], {})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--nodes 2", "--nodes needs --slurm"),
        ("-- -p gpu", "-p gpu would need --slurm"),
        ("--slurm --address auto", "does not go with --address"),
        ("--slurm", "sbatch, which is not on PATH"),
    ],
)
def test_a_wrong_command_leaves_no_run(plan, tmp_path, words, said):
    done = farm("run", "suite.yaml", *words.split(), env={"PATH": str(tmp_path)})
    assert done.returncode == 2 and said in done.stderr
    assert not list(tmp_path.glob("home/runs/*"))
