"""Sweeps on real Slurm, through the installed command. These need Slurm's packages, and not the field environment."""

import re
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

import farm.jobs as bundled
from tests.helpers.commands import FARM, farm, folders_of, result_in, start_farm, wait_for
from tests.helpers.machine import paused
from tests.helpers.podman import own_podman
from tests.helpers.slurm import slurm  # noqa: F401

ENDLESS = """
    jobs:
      - name: long
        resources: {nodes: NODES}
        stages: [{kind: train, run: python fake.py pace=0.1 steps=6000 children=2}]
"""


@pytest.fixture(autouse=True)
def cluster(slurm, fake, monkeypatch):  # noqa: F811
    """Each test must leave no job and no process."""
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)
    yield slurm
    try:
        slurm.wait_until_empty()
    finally:
        slurm("scancel", "--me")


def endless(write, nodes=2):
    return write("suite.yaml", ENDLESS.replace("NODES", str(nodes)))


def stages(out="out"):
    return {job["name"]: job["stages"][0] for job in result_in(out)["jobs"]}


def wait_for_steps(command=None, out="out", logs=1):
    def have_begun():
        assert command is None or command.poll() is None, command.stdout.read()
        return sum("step=3" in log.read_text() for log in Path(out).glob("stages/*/*/log*.txt")) >= logs

    wait_for(have_begun, 200)


def assert_cancelled(command, why, out="out"):
    output = command.communicate()[0]
    assert command.returncode == 130 and why in output and "Traceback" not in output, output
    result = result_in(out)
    assert result["status"] == "cancelled" and result["interrupted"] and result["ended"], output
    assert not any(stage["findings"] for stage in stages(out).values())
    assert "cancelled" in Path(out, "report.html").read_text() and Path(out, "junit.xml").exists()


def named(cluster, word):
    found = []
    for process in cluster.processes():
        with suppress(psutil.Error):
            found += [process] * (word in process.cmdline())
    return found


def janitor_of(owner):
    files = {each.readlink() for each in Path(f"/proc/{owner.pid}/fd").iterdir() if each.exists()}
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/fd/0").readlink() in files and "janitor.py" in " ".join(process.cmdline()):
                return process
    raise AssertionError("it has no janitor")


def test_the_demo_catches_its_fault_with_one_stage_on_both_nodes(tmp_path):
    yaml = YAML(typ="safe")
    demo = yaml.load(Path(bundled.__file__).with_name("demo.yaml"))
    demo["jobs"][2] |= {"processes": 1, "resources": {"gpus": 0, "nodes": 2}}
    yaml.dump(demo, tmp_path / "demo.yaml")
    done = farm("run", "demo.yaml", "--slurm", "--nodes", 2, "--cpu", "--out", "out", "--", "--cpus-per-task=2")
    statuses = {job["name"]: job["status"] for job in result_in("out")["jobs"]}
    assert statuses == {"lm-deepspeed": "passed", "planted-fault": "regressed", "policy-ddp": "passed"}, done.stdout
    planted = stages()["planted-fault"]
    assert done.returncode == 1 and planted["stopped_early"] and planted["findings"][0]["check"] == "finite"
    assert len(set(stages()["policy-ddp"]["attempt_log"][0]["nodes"])) == 2


def test_scancel_in_mid_sweep_leaves_reports_and_nothing_else(cluster, write):
    command = start_farm("run", endless(write), "--slurm", "--out", "out")
    wait_for_steps(command, logs=2)
    folders = folders_of(cluster.processes())
    cluster("scancel", *cluster.jobs())
    assert_cancelled(command, "was cancelled")
    cluster.wait_until_empty()
    assert len(folders) >= 4
    wait_for(lambda: not any(map(Path.exists, folders)), 20)


def test_scancel_ends_the_containers_on_both_nodes(cluster, write):
    suite = write("suite.yaml", ENDLESS.replace("NODES}", "2}\n        container: localhost/python"))
    with own_podman() as podman:
        podman.make_image("localhost/python", python=True)
        command = start_farm("run", suite, "--slurm", "--out", "out", env=podman.env)
        wait_for_steps(command, logs=2)
        assert len(podman.containers()) == 2
        cluster("scancel", "--me")
        assert_cancelled(command, "was cancelled")
        cluster.wait_until_empty()
        assert podman.containers() == []


def test_a_stage_that_the_signal_reaches_before_the_driver_gets_no_verdict(cluster, write):
    """Under cgroups Slurm signals every process, in no order. Here the driver's signal is held up."""
    write("saves.py", "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(0))\nimport fake\n")
    suite = """
        defaults: {env: {PACE: "0.1", STEPS: "6000"}}
        jobs:
          - {name: dies, stages: [{kind: train, run: python fake.py victim=1}]}
          - {name: saves, stages: [{kind: train, run: python saves.py victim=1}]}
    """
    command = start_farm("run", write("suite.yaml", suite), "--slurm", "--out", "out", "--", "-c2")
    wait_for_steps(command, logs=2)
    with paused(lambda: [cluster.daemons["n1"], cluster.daemons["n2"]]):
        cluster("scancel", *cluster.jobs())
        for trainer in named(cluster, "victim=1"):
            trainer.terminate()
        wait_for(lambda: result_in("out")["ended"])
    assert_cancelled(command, "was cancelled")
    assert [stage["status"] for stage in stages().values()] == ["cancelled"] * 2


def test_a_time_limit_is_no_regression(cluster, write):
    command = start_farm("run", endless(write, nodes=1), "--slurm", "--out", "out", "--", "--time=10")
    wait_for_steps(command)
    cluster("scontrol", "update", f"JobId={cluster.jobs()[0]}", "EndTime=now+2")
    assert_cancelled(command, "reached its time limit")
    assert farm("status").returncode == 130


def test_a_warning_to_the_batch_script_cancels_the_run(cluster, write):
    command = start_farm("run", endless(write, nodes=1), "--slurm", "--out", "out")
    wait_for_steps(command)
    cluster("scancel", "--batch", "--signal=USR1", *cluster.jobs())
    assert_cancelled(command, "interrupted")


def test_preemption_is_no_regression_though_only_the_steps_are_warned(cluster, write):
    command = start_farm("run", endless(write), "--slurm", "--out", "out")
    wait_for_steps(command, logs=2)
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert_cancelled(command, "was preempted")


def test_a_job_that_is_killed_outright_is_ended_from_outside(cluster, write):
    farm("run", endless(write, nodes=1), "--slurm", "--detach", "--out", "out")
    wait_for_steps()
    # As when its node fails, no janitor is left either.
    [driver] = named(cluster, "head")
    janitor = janitor_of(driver)
    with paused(lambda: [janitor]):
        driver.kill()
        wait_for(lambda: not cluster.jobs())
        done = farm("status")
        assert done.returncode == 3 and "its driver died" in done.stdout and "ended as FAILED" in done.stdout
        assert result_in("out")["status"] == "error" and Path("out/junit.xml").exists()


def test_two_detached_runs_share_a_node_and_do_not_meet(cluster, write):
    suite = """
        jobs:
          - name: long
            resources: {gpus: 1}
            stages: [{kind: train, run: "echo gpu $CUDA_VISIBLE_DEVICES; python fake.py pace=0.1 steps=6000"}]
    """
    words = "run", write("suite.yaml", suite), "--slurm", "--detach", "--out"
    runs = {out: farm(*words, out, "--", "--nodelist=n1").stdout.split()[-1] for out in "ab"}
    for out in runs:
        wait_for_steps(out=out)
    assert {re.search(r"gpu \S+", farm("logs", run).stdout)[0] for run in runs.values()} == {"gpu 0", "gpu 1"}
    raylets = [each for each in cluster.processes() if each.name() == "raylet"]
    assert len({each.environ()["RAY_AUTH_TOKEN"] for each in raylets}) == 2
    taken = farm("run", "suite.yaml", "--out", "a")
    assert taken.returncode == 2 and "is using" in taken.stderr

    assert "stopped" in farm("stop", runs["a"]).stdout and farm("status", runs["a"]).returncode == 130
    assert stages("a")["long"]["reason"] == "stopped by `farm stop`"
    other = farm("status", runs["b"])
    assert other.returncode == 0 and "is RUNNING" in other.stdout and stages("b")["long"]["attempts"] == 1
    following = start_farm("logs", runs["b"], "--follow")
    farm("stop", runs["b"])
    assert "step=3" in following.communicate()[0] and following.returncode == 0


def test_a_run_that_waits_in_the_queue_can_be_seen_stopped_and_cancelled(cluster, write):
    words = "run", endless(write), "--slurm", "--out", "out"
    farm(*words, "--detach", "--", "--hold")
    waiting = farm("status")
    assert waiting.returncode == 0 and "is PENDING (JobHeld" in waiting.stdout and farm("logs").stdout == ""
    assert farm("stop").returncode == 0 and not cluster.jobs()
    assert farm("status").returncode == 130 and "`farm stop`" in stages()["long"]["reason"]
    for why in ("was cancelled", "`farm stop`"):
        command = start_farm(*words, "--", "--hold")
        while "PENDING" not in (line := command.stdout.readline()):
            assert line
        command.send_signal(signal.SIGINT) if "stop" in why else cluster("scancel", *cluster.jobs())
        assert_cancelled(command, why)


def test_a_suite_that_lost_a_job_while_it_waited_does_not_pass(cluster, write):
    command = start_farm("run", endless(write), "--slurm", "--out", "out", "--", "--hold")
    wait_for(Path("out/slurm-job.json").exists)
    write("suite.yaml", "jobs: [{name: other, stages: [{kind: command, run: 'true'}]}]")
    cluster("scontrol", "release", *cluster.jobs())
    assert "no longer has long" in command.communicate()[0] and command.returncode == 2
    assert result_in("out")["status"] == "error"


def test_repeats_seed_a_baseline_in_one_allocation(write):
    write("suite.yaml", "jobs: [{name: a, stages: [{kind: train, run: python fake.py}]}]")
    done = farm("run", "suite.yaml", "--slurm", "--repeat", 4, "--require-baseline", "--history", "my.db")
    runs = re.findall(r"^run (\S+) is in", done.stdout, re.MULTILINE)
    assert done.returncode == 0 and len(set(runs)) == 4 and Path("my.db").exists(), done.stdout + done.stderr
    assert [result_in(f"home/runs/{run}")["run"] for run in runs] == runs and farm("status").returncode == 0


SIZES = """
    jobs:
      - {name: fits, resources: {nodes: NODES, gpus: GPUS}, stages: [{kind: command, run: "echo gpus $CUDA_VISIBLE_DEVICES"}]}
      - {name: cpus, resources: {cpus: 3}, stages: [{kind: command, run: "true"}]}
      - {name: gpus, resources: {gpus: 3}, stages: [{kind: command, run: "true"}]}
      - {name: nodes, resources: {nodes: 3}, stages: [{kind: command, run: "true"}]}
      - {name: crashes, stages: [{kind: command, run: "kill -TERM $$"}]}
"""


@pytest.mark.parametrize(
    ("launch", "nodes", "size"),
    [
        ("sbatch --wait --nodes=2 --ntasks=4 --gpus-per-task=1 --wrap={!r}", 2, 2),
        ("salloc --nodes=2 --gres=gpu:1 {}", 2, 1),
        ("srun --gres=gpu:1 {}", 1, 1),
    ],
    ids=["sbatch", "salloc", "srun"],
)
def test_inside_an_allocation_a_run_uses_all_of_it_and_no_more(write, launch, nodes, size):
    write("suite.yaml", SIZES.replace("NODES", str(nodes)).replace("GPUS", str(size)))
    done = subprocess.run(
        shlex.split(launch.format(f"{FARM} run suite.yaml --out out")), capture_output=True, text=True
    )
    found = stages()
    assert done.returncode == 1 and found["fits"]["status"] == "passed", done.stdout + done.stderr
    assert found["fits"]["attempt_log"][0]["devices"] == [["0", "1"][:size]] * nodes
    assert found["crashes"]["status"] == "crashed"
    for name in ("cpus", "gpus"):
        assert f"no node has more than {size} in Slurm job" in found[name]["findings"][0]["message"]
    assert f"has {nodes} such node" in found["nodes"]["findings"][0]["message"]


def test_the_nodes_leave_when_a_driver_under_salloc_is_killed(cluster, write):
    script = f"{FARM} run {endless(write)} --out out; read"
    with subprocess.Popen(["salloc", "--nodes=2", "bash", "-c", script], stdin=subprocess.PIPE) as shell:
        wait_for_steps(logs=2)
        named(cluster, "--out")[0].kill()
        wait_for(lambda: {each.name() for each in cluster.processes()} <= {"salloc", "bash"})
        assert shell.poll() is None and not cluster("squeue", "--steps", "--noheader")
    assert stages()["long"]["reason"] == "its driver died"
