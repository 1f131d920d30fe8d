"""Runs the suites of docs/stacks.md on the CPU, with the real trainers.

Their requirements conflict, so each has an environment of its own, which a variable such as LEROBOT_PYTHON names.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers.commands import farm, result_in
from tests.helpers.guide import GUIDE, SUITES

PROGRAMS = Path(__file__).with_name("stacks")


def python_of(name):
    return os.environ.get(variable := f"{name.upper()}_PYTHON") or pytest.skip(f"needs {variable}")


def run(name, changes, python=None, flags=("--cpu",)):
    text = SUITES[name].replace("    stages:", f"    python: {python}\n    stages:") if python else SUITES[name]
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    Path("farm.yaml").write_text(text)
    done = farm("run", "farm.yaml", "--out", "out", *flags, env={"HF_HOME": str(Path("hf").absolute())})
    print(done.stdout)
    return result_in("out")["jobs"][0]["stages"]


def expect_passed(stages, *checks):
    for stage in stages:
        assert stage["status"] == "passed", stage["findings"]
        passed = {each["name"] for each in stage["checks"] if each["status"] == "passed"}
        wanted = {"train": checks, "resume": ("resume",), "convert": ()}[stage["kind"]]
        assert passed >= {"checkpoint", *wanted}, stage["checks"]


def test_megatron():
    small = "--num-layers 2 --hidden-size 32 --seq-length 32 --lr 3e-3 --num-workers 0 --use-cpu-initialization"
    small += " --distributed-backend gloo --transformer-impl local --no-persist-layer-norm"
    small += " --no-gradient-accumulation-fusion --no-masked-softmax-fusion"
    program = PROGRAMS / "megatron_on_cpu.py"
    changes = {"torchrun": "python -m torch.distributed.run", "pretrain_gpt.py $ARGS": f"{program} $ARGS {small}"}
    stages = run("megatron", changes, python_of("megatron"))
    expect_passed(stages, "weights", "loss_drop", "loop")
    assert not [each["message"] for stage in stages for each in stage["warnings"]]


def test_torchtitan():
    python, program = python_of("torchtitan"), PROGRAMS / "torchtitan_on_cpu.py"
    subprocess.run([python, program, "assets"], check=True)
    small = "--training.seq_len 16 --training.local_batch_size 2 --training.disable_cuda_graphs"
    small += " --training.mixed_precision_param float32"
    # The default backend needs a newer torch than 2.13.
    small += " --parallelism.spmd_backend partial_dtensor"
    changes = {"torchrun": "python -m torch.distributed.run", "-m torchtitan.train $ARGS": f"{program} $ARGS {small}"}
    expect_passed(run("torchtitan", changes, python), "weights", "loss_drop")


def test_verls_settings_workers_checkpoints_and_merger():
    changes = {"-m verl.trainer.main_ppo": str(PROGRAMS / "verl_on_cpu.py")}
    stages = run("verl", changes, python_of("verl"), flags=("--num-gpus", 2, "--num-cpus", 16))
    expect_passed(stages, "weights", "reward")
    assert "equal their source" in stages[2]["checks"][0]["note"] and stages[0]["last_step"] == 20


def test_lerobot():
    python = python_of("lerobot")
    subprocess.run([python, PROGRAMS / "lerobot_data.py"], check=True)
    small = "--dataset.repo_id=local/circles --dataset.root=circles --policy.device=cpu --num_workers=0"
    small += " --policy.dim_model=32 --policy.dim_feedforward=64 --policy.chunk_size=4 --policy.n_action_steps=4"
    small += " --policy.optimizer_lr=1e-3"
    expect_passed(run("lerobot", {"--dataset.repo_id=lerobot/pusht": small}, python), "weights", "loss_drop")


def test_a_private_ray_says_what_waits_for_a_placement_group_or_inside_one():
    asks = {
        "apart": "ray.get(placement_group([{'CPU': 1}] * 2, 'STRICT_SPREAD').ready())",
        "inside": "place = PlacementGroupSchedulingStrategy(placement_group([{'CPU': 1}]))\n"
        "Worker = ray.remote(num_cpus=1, scheduling_strategy=place)(type('Worker', (), {}))\n"
        "workers = [Worker.remote(), Worker.remote()]\n"
        "ray.get([each.__ray_ready__.remote() for each in workers])",
    }
    for name, code in asks.items():
        imports = "from ray.util import placement_group\nfrom ray.util.scheduling_strategies import *"
        Path(f"{name}.py").write_text(f"import ray\n{imports}\nray.init()\n{code}")
    stages = {name: {"kind": "train", "run": f"python {name}.py", "startup": "60s"} for name in asks}
    jobs = [{"name": name, "resources": {"cpus": 2}, "stages": [each]} for name, each in stages.items()]
    Path("farm.yaml").write_text(json.dumps({"jobs": jobs}))
    farm("run", "farm.yaml", "--out", "out", "--num-cpus", 4)
    apart, inside = (job["stages"][0]["findings"][0] for job in result_in("out")["jobs"])
    assert apart["code"] == inside["code"] == "cannot-place"
    assert "nodes: 2" in apart["message"] and "in a placement group that needs {CPU: 1}" in inside["message"]


def test_a_deepspeed_pipeline():
    shutil.copy(GUIDE.parents[1] / "examples" / "pipeline" / "train.py", ".")
    expect_passed(run("pipeline", {}), "weights", "loss_drop", "grad_sync")
