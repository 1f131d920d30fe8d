import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

REPOSITORY = Path(__file__).parents[2]


def test_cluster_yaml_passes_rays_schema_and_scales_to_zero():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = yaml.safe_load((REPOSITORY / "cluster.yaml").read_text())
    validate_config(prepare_config(config))
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    assert all("RAY_AUTH_MODE=token" in config[f"{node}_start_ray_commands"][0] for node in ("head", "worker"))


def test_the_rayjob_runs_a_suite_that_exists_on_workers_from_zero():
    spec = yaml.safe_load((REPOSITORY / "deploy/rayjob.yaml").read_text())["spec"]
    assert (REPOSITORY / spec["entrypoint"].split()[2].removeprefix("/repository/")).is_file()
    assert spec["rayClusterSpec"]["workerGroupSpecs"][0]["minReplicas"] == 0


def test_the_workflow_passes_actionlint():
    actionlint = shutil.which("actionlint") or pytest.skip("needs actionlint")
    done = subprocess.run([actionlint, REPOSITORY / ".github/workflows/nightly.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_cluster_yaml_names_its_images_profiles_and_the_tested_torch():
    config = yaml.safe_load((REPOSITORY / "cluster.yaml").read_text())
    guide = (REPOSITORY / "docs/nightly.md").read_text()
    for kind in config["available_node_types"].values():
        assert kind["node_config"]["ImageId"].startswith(("ami-", "resolve:ssm:/aws/service/deeplearning/"))
        assert f"role/{kind['node_config']['IamInstanceProfile']['Name']}" in guide
    pins = [word for word in config["setup_commands"][0].split() if "==" in word]
    assert "torch==2.13.0" in pins and set(pins) <= set((REPOSITORY / "constraints.txt").read_text().split())
    assert (
        config["docker"]["image"].endswith("-cu130")
        and f"ray=={config['docker']['image'].split(':')[1].split('-')[0]}" in pins
    )


def test_the_workflows_session_outlasts_its_job_and_the_job_its_steps():
    job = yaml.safe_load((REPOSITORY / ".github/workflows/nightly.yml").read_text())["jobs"]["sweep"]
    (seconds,) = filter(None, (step.get("with", {}).get("role-duration-seconds") for step in job["steps"]))
    assert sum(step.get("timeout-minutes", 0) for step in job["steps"]) + 15 < job["timeout-minutes"] < seconds / 60
    assert f"--max-session-duration {seconds}" in (REPOSITORY / "docs/nightly.md").read_text()


def test_the_workflows_in_the_docs_pass_actionlint():
    actionlint = shutil.which("actionlint") or pytest.skip("needs actionlint")
    first, second = (REPOSITORY / "docs/pull-request.md").read_text().split("```yaml\n")[1:]
    for block in (first, second):
        done = subprocess.run([actionlint, "-"], input=block.partition("```")[0], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
