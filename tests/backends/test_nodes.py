import hashlib
import json
import os
import random
import shutil
import time
from contextlib import closing

import pytest

from farm.driver.shipping import MAX_BYTES, pack_folder
from farm.util.errors import InputError
from tests.backends import faults
from tests.backends.chaos import Scene, disturb
from tests.backends.local_cluster import LocalCluster, free_port
from tests.conftest import PROGRAMS
from tests.helpers.commands import farm, result_in, start_farm, wait_for
from tests.helpers.machine import paused


@pytest.fixture(scope="module")
def nodes():
    with closing(LocalCluster(workers=2, dashboard=True)) as cluster:
        yield cluster


def run_on(cluster, suite, *flags, address=None, **env):
    return farm("run", suite, "--out", "out", "--address", address or cluster.address, *flags, env=cluster.env | env)


def test_deepspeed_on_two_nodes_that_share_no_disk(nodes, write):
    train = "python -m farm.jobs.train --engine zero3 --steps 12"
    suite = f"""
        jobs:
          - name: j
            resources: {{gpus: 1, nodes: 2}}
            stages:
              - kind: train
                run: {train} --save-every 6 --out ${{{{ job.dir }}}}/a
                checkpoint: ${{{{ job.dir }}}}/a/final
              - kind: resume
                run: {train} --resume ${{{{ job.dir }}}}/a/step-6 --out ${{{{ job.dir }}}}/b
                from_step: 6
                steps: 12
    """
    done = run_on(nodes, write("s.yaml", suite))
    assert done.returncode == 0, done.stdout
    assert len(set(result_in("out")["jobs"][0]["stages"][0]["attempt_log"][0]["nodes"])) == 2


LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 1 --local-addr ${{ stage.master_addr }}",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --num_machines 2 --machine_rank ${{ node.rank }} --gpu_ids 0 --main_process_ip ${{ stage.master_addr }} --main_process_port ${{ stage.port }}",
    "deepspeed": "printf 'a slots=1\\nb slots=1\\n' > ${{ job.dir }}/hosts; deepspeed --hostfile ${{ job.dir }}/hosts --no_ssh --node_rank ${{ node.rank }} --master_addr ${{ stage.master_addr }} --master_port ${{ stage.port }}",
}


def test_launchers_on_two_nodes_keep_to_their_gpus(nodes, write, tmp_path):
    write(
        "ranks.py",
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        print(f"I am {dist.get_rank()} of {dist.get_world_size()} on {os.environ['CUDA_VISIBLE_DEVICES']}.")
        dist.barrier()
        """,
    )
    stage = {"kind": "command", "timeout": "5m", "resources": {"gpus": 1, "nodes": 2}}
    # The first job holds GPU 0 of both nodes until the others are done.
    jobs = [{"name": "holder", "stages": [stage | {"run": f"until test -e {tmp_path}/done; do sleep 0.2; done"}]}]
    stages = [stage | {"name": name, "run": f"{launcher} ranks.py"} for name, launcher in LAUNCHERS.items()]
    jobs.append({"name": "j", "stages": [*stages, stage | {"run": f"touch {tmp_path}/done"}]})
    done = run_on(nodes, write("s.yaml", json.dumps({"jobs": jobs})), "--fail-fast")
    assert done.returncode == 0, done.stdout
    for stage in result_in("out")["jobs"][1]["stages"][:3]:
        for rank, log in enumerate(("log.txt", "log.node1.txt")):
            (device,) = stage["attempt_log"][0]["devices"][rank]
            assert f"I am {rank} of 2 on {device}." in (tmp_path / "out" / stage["folder"] / log).read_text()


@pytest.fixture
def s3(request):
    from moto.server import ThreadedMotoServer
    from pyarrow.fs import FileSystem

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    uri = f"s3://key:secret@bucket/farm?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    FileSystem.from_uri(f"{uri}&allow_bucket_creation=true")[0].create_dir("bucket")
    yield uri
    server.stop()


@pytest.mark.parametrize("kind", ["path", "s3"])
def test_the_folder_is_shipped_and_a_jobs_files_move_through_storage(nodes, write, request, tmp_path, kind):
    (
        write("repo/.gitignore", "*.big\n"),
        write("repo/data.big", ""),
        write("repo/farm.py", "raise SystemExit('shadowed')"),
    )
    suite = f"""
        storage: "{request.getfixturevalue("s3") if kind == "s3" else tmp_path / "storage"}"
        jobs:
          - name: j
            stages:
              - {{kind: command, name: head, run: "echo kept > ${{{{ job.dir }}}}/a; ln -s ${{{{ job.dir }}}}/a ${{{{ job.dir }}}}/b", resources: {{cpus: 1}}}}
              - {{kind: command, name: worker, run: "cat ${{{{ job.dir }}}}/b; ls", resources: {{gpus: 1}}}}
    """
    done = run_on(nodes, write("repo/s.yaml", suite))
    assert done.returncode == 0, done.stdout
    head, worker = result_in("out")["jobs"][0]["stages"]
    assert head["attempt_log"][0]["nodes"] != worker["attempt_log"][0]["nodes"]
    assert (tmp_path / "out" / worker["folder"] / "log.txt").read_text().split() == ["kept", "farm.py", "s.yaml"]


def test_too_large_a_folder_is_refused_with_its_largest_file(tmp_path):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match=r"weights\.bin"):
        pack_folder(tmp_path)


def test_a_submission_through_the_jobs_api_with_its_token(nodes, write, fake, tmp_path):
    write("farm.py", "raise SystemExit('shadowed')")
    suite = write(
        "s.yaml",
        """
        webhook: HOOK
        jobs:
          - {name: fits, secrets: [TOKEN], resources: {gpus: 1}, stages: [{kind: command, run: 'echo "$TOKEN"; printenv TOKEN | md5sum; printenv OTHER HOOK || true'}]}
          - {name: too-large, resources: {gpus: 9}, stages: [{kind: command, run: x}]}
          - {name: long, secrets: [OTHER], stages: [{kind: command, run: echo begun; sleep 600}]}
        """,
    )
    # Ray would expand the first three, and the last character is a byte that is not UTF-8.
    token = "a$HOME ${PATH} ${UNSET} $$ \\$x \\u0024 '\"é\n\udcff"
    given = {"TOKEN": token, "OTHER": "another-secret", "HOOK": "not-a-url"}
    refused = run_on(nodes, suite, address=nodes.url, RAY_AUTH_TOKEN="wrong", **given)
    assert refused.returncode == 3 and "token" in refused.stderr
    done = run_on(nodes, suite, "-k", "fits", "-k", "too", address=nodes.url, **given)
    assert done.returncode == 3 and "can never fit" in done.stdout, done.stdout + done.stderr
    assert [job["status"] for job in result_in("out")["jobs"]] == ["passed", "error"]
    digest = hashlib.md5(os.fsencode(token + "\n")).hexdigest()
    assert (tmp_path / "out/stages/fits/command/log.txt").read_text() == f"***\n{digest}  -\n"

    suite.write_text(
        suite.read_text().replace(
            "{gpus: 9}, stages: [{kind: command, run: x", "{gpus: 1}, stages: [{kind: command, run: ls"
        )
    )
    first = result_in("out")["run"]
    assert run_on(nodes, suite, "--rerun-failed", address=nodes.url).returncode == 0
    assert [(job["status"], job["kept_from"]) for job in result_in("out")["jobs"]] == [
        ("passed", first),
        ("passed", None),
    ]
    assert (tmp_path / "out/stages/fits/command/log.txt").exists() and "fits" in (
        tmp_path / "out/junit.xml"
    ).read_text()

    assert run_on(nodes, suite, "-k", "long", "--detach", address=nodes.url, **given).returncode == 0
    wait_for(lambda: "running   long" in farm("status", env=nodes.env).stdout)
    assert "begun" in farm("logs", env=nodes.env).stdout
    assert farm("stop", env=nodes.env).returncode == 0
    assert farm("status", env=nodes.env).returncode == 130


@pytest.mark.parametrize("fault", [faults.kill_node, faults.kill_runner, faults.kill_monitor, faults.kill_driver])
def test_killing_one_part_changes_no_verdict_and_leaves_nothing(nodes, tmp_path, fault):
    assert disturb(fault, Scene(tmp_path, random.Random(1), nodes)) == []


def test_a_paused_node_is_waited_for_or_its_stage_is_tried_again(nodes, write, tmp_path):
    shutil.copy(PROGRAMS / "lockstep.py", tmp_path)
    # One job may start long after the other, so both go on until the pause is over.
    suite = """
        defaults: {resources: {gpus: 1, nodes: 2}, stall: 5s}
        jobs: [{name: j, matrix: {patience: [600, 5]}, stages: [{kind: train, run: "python lockstep.py 20 ${{ matrix.patience }} HERE"}]}]
    """.replace("HERE", str(tmp_path))
    driver = start_farm("run", write("s.yaml", suite), "--out", "out", "--address", nodes.address, env=nodes.env)
    wait_for(lambda: len(list(tmp_path.glob("began.*"))) == 2)
    with paused(lambda: nodes.processes("", list(nodes.nodes)[-1:])):
        time.sleep(8)
    (tmp_path / "woken").touch()
    output = driver.communicate()[0]
    waits, gives_up = (job["stages"][0] for job in result_in("out")["jobs"])
    assert (driver.returncode, waits["attempts"]) == (0, 1), output
    assert "paused or out of reach" in " ".join(waits["notices"]), output
    assert gives_up["attempts"] > 1 and "paused" in gives_up["attempt_log"][0]["message"], output


def test_scaling_from_zero_and_back(write):
    workers = {
        "gpu": {
            "resources": {"CPU": 2, "GPU": 1, "object_store_memory": 100_000_000},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 1,
        }
    }
    suite = "jobs: [{name: j, matrix: {gpus: [1, 2]}, resources: {gpus: '${{ matrix.gpus }}'}, stages: [{kind: command, run: 'true'}]}]"
    with closing(LocalCluster(worker_types=workers)) as cluster:
        done = run_on(cluster, write("s.yaml", suite))
        assert [job["status"] for job in result_in("out")["jobs"]] == ["passed", "error"], done.stdout
        assert "for the autoscaler" in done.stdout and "can never fit" in done.stdout
        wait_for(lambda: cluster.ask("sum(node['Alive'] for node in ray.nodes())") == 1)
