import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from farm.api.sweeps import run_plan
from farm.driver.options import Options
from farm.suite.loader import load_plan
from tests.helpers.commands import result_in

REPOSITORY = Path(__file__).parents[2]


def test_the_demo_from_a_wheel_in_a_folder_that_has_its_own_packages(tmp_path, write):
    left_out = shutil.ignore_patterns(".*", "build", "tests", "*.egg-info")
    shutil.copytree(REPOSITORY, tmp_path / "source", ignore=left_out, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "./source"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    subprocess.run([*pip, "--python", "env", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert [each.name for each in packages.iterdir() if not each.name.endswith("-info")] == ["farm"]
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("jobs/__init__.py", "checks/__init__.py", "farm.py"):
        write(f"user/{name}", "raise SystemExit('the wrong package was imported')")
    done = subprocess.run(
        [tmp_path / "env/bin/farm", "demo", "--out", "out"], cwd="user", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    statuses = {job["name"]: [stage["status"] for stage in job["stages"]] for job in result_in("user/out")["jobs"]}
    assert statuses == {"lm-deepspeed": ["passed"] * 4, "planted-fault": ["regressed"], "policy-ddp": ["passed"]}


@pytest.mark.parametrize("rate", ["1e-4", "1e30"])
def test_the_trainer_example_passes_and_is_stopped_once_its_weights_turn_nan(cluster, monkeypatch, rate):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"):
        pytest.skip("needs distilbert/distilgpt2 in the Hugging Face cache")
    monkeypatch.setitem(os.environ, "LR", rate)
    stage = run_plan(load_plan(REPOSITORY / "examples/trainer/suite.yaml", cpu=True), Options()).jobs[0].stages[0]
    if rate == "1e-4":
        assert (stage.status, stage.last_step, stage.series["loss"]) == ("passed", 16, "loss"), stage.findings
    else:
        assert (stage.findings[0].check, stage.stopped_early) == ("finite", True) and stage.last_step <= 4
