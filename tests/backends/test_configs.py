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
