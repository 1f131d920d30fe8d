"""`--repeat` and `--bisect` through the jobs API of a real Ray. These need no field environment."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from tests.backends.local_cluster import LocalCluster
from tests.conftest import PROGRAMS
from tests.helpers.commands import farm, result_in, wait_for
from tests.revisions.repository import Repository


@pytest.fixture(scope="module")
def cluster():
    with closing(LocalCluster(dashboard=True)) as cluster:
        yield cluster


def submit(cluster, suite, *flags):
    return farm("run", suite, "--address", cluster.url, *flags, env=cluster.env)


def test_repeats_seed_a_baseline_and_a_bisection_names_the_commit(cluster, tmp_path):
    repository = Repository(tmp_path / "repo")
    suite = "jobs: [{name: j, stages: [{kind: train, run: python fake.py $(cat flags data), checks: {speed: false}}]}]"
    repository.commit({"ci/s.yaml": suite, "ci/fake.py": (PROGRAMS / "fake.py").read_text(), "ci/flags": ""})
    (repository.path / "ci/data").write_text("steps=40")
    # The data stays untracked, and the trials must get it all the same.
    (repository.path / ".git/info/exclude").write_text("data\n")
    done = submit(cluster, "repo/ci/s.yaml", "--repeat", 4, "--require-baseline")
    assert done.returncode == 0, done.stdout + done.stderr
    runs = {result_in(folder)["run"]: result_in(folder) for folder in Path("home/runs").iterdir()}
    assert [run["status"] for run in runs.values()] == ["passed"] * 4
    assert json.loads(farm("status", "--json").stdout)["run"] == max(runs, key=lambda run: runs[run]["started"])

    made = [repository.commit({"ci/flags": f"note={n} shift={1 + (n > 0) / 10} "}) for n in range(3)]
    done = submit(cluster, "repo/ci/s.yaml", "--bisect", "--repeat", 2, "--out", "out")
    (stage,) = result_in("out")["jobs"][0]["stages"]
    assert (done.returncode, stage["first_bad"]) == (1, made[1]), stage["notices"]
    assert made[1][:7] in done.stdout and list(Path("out/trials/j").glob("*/result.json"))


def test_the_submitted_id_stands_for_the_latest_repeat_and_stops_it(cluster, write, tmp_path):
    count = tmp_path / "count"
    second = f"echo >>{count}; [[ $(wc -l <{count}) == 1 ]] || {{ echo second; sleep 600; }}"
    stages = [{"kind": "command", "run": second}, {"kind": "command", "name": "after", "run": "echo first"}]
    suite = write("suite/s.yaml", json.dumps({"name": "stopped", "jobs": [{"name": "j", "stages": stages}]}))
    run = submit(cluster, suite, "--repeat", 3, "--detach").stdout.split()[-1]
    wait_for(lambda: count.exists() and count.read_text() == "\n\n")
    wait_for(lambda: "second" in farm("logs", run, env=cluster.env).stdout)
    assert farm("stop", run, env=cluster.env).returncode == 0
    assert [farm("status", name, env=cluster.env).returncode for name in (run, "last")] == [130, 130]
    assert "first" not in farm("logs", run).stdout and count.read_text() == "\n\n"


def test_a_bisection_can_be_stopped(cluster, tmp_path):
    repository = Repository(tmp_path / "repo")
    command = f"if [[ $PWD == *farm-copies* ]]; then touch {tmp_path}/trial; sleep 600; fi; test ! -e broken"
    suite = {"name": "slow", "jobs": [{"name": "j", "stages": [{"kind": "command", "run": command}]}]}
    repository.commit({"s.yaml": json.dumps(suite)})
    assert submit(cluster, "repo/s.yaml").returncode == 0
    repository.commit({"broken": ""})
    submit(cluster, "repo/s.yaml", "--bisect", "--detach", "--out", "out")
    wait_for((tmp_path / "trial").exists)
    assert farm("stop", env=cluster.env).returncode == 0
    assert "stopped by `farm stop`" in result_in("out")["jobs"][0]["stages"][0]["notices"][-1]
