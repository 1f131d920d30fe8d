"""Real Podman, through the `farm` command. tests/field/test_containers.py has the longer cases."""

import shutil

import pytest

from tests.conftest import PROGRAMS
from tests.helpers.commands import farm, marked, result_in, start_farm, wait_for
from tests.helpers.podman import PACKAGES, own_podman


@pytest.fixture
def podman():
    with own_podman() as podman:
        yield podman


def test_a_matrix_over_two_images_catches_a_frozen_layer_and_a_stop_leaves_no_container(podman, write, tmp_path):
    podman.make_image("localhost/good", python=True, PYTHONPATH=PACKAGES)
    podman.make_image("localhost/frozen", python=True, PYTHONPATH=PACKAGES, FREEZE=1)
    shutil.copy(PROGRAMS / "in_container.py", tmp_path)
    suite = f"""
        jobs:
          - name: train
            matrix: {{image: [good, frozen]}}
            container: localhost/${{{{ matrix.image }}}}
            mounts: ["{PACKAGES}:ro"]
            env: {{OUT: "${{{{ job.dir }}}}/final.pt"}}
            stages: [{{kind: train, run: python in_container.py, checkpoint: "${{{{ job.dir }}}}/final.pt"}}]
          - name: long
            container: localhost/good
            resources: {{gpus: 1}}
            secrets: [TOKEN]
            stages: [{{kind: command, run: 'trap "" TERM; echo "$container $TOKEN on $CUDA_VISIBLE_DEVICES"; touch begun; sleep 600'}}]
    """
    env = podman.env | {"TOKEN": "a 'secret' $HOME", "MARK": str(tmp_path)}
    driver = start_farm("run", write("s.yaml", suite), "--out", "out", "--num-cpus", 3, "--num-gpus", 1, env=env)

    def has_trained():
        assert driver.poll() is None, driver.stdout.read()
        jobs = (tmp_path / "begun").exists() and result_in("out")["jobs"][:2]
        return jobs and all(job["stages"][0]["status"] not in ("pending", "running") for job in jobs)

    try:
        wait_for(has_trained, 300)
        assert podman.containers()
    finally:
        farm("stop", "out")
    output = driver.communicate()[0]
    good, frozen, long = (job["stages"][0] for job in result_in("out")["jobs"])
    assert [stage["status"] for stage in (good, frozen, long)] == ["passed", "regressed", "cancelled"], output
    assert good["last_step"] == 60 and not good["notices"]
    assert frozen["findings"][0]["check"] == "weights" and "0.weight" in frozen["findings"][0]["message"]
    assert (tmp_path / "out" / long["folder"] / "log.txt").read_text() == "podman *** on 0\n"
    assert podman.containers() == []
    wait_for(lambda: not marked(str(tmp_path)))
