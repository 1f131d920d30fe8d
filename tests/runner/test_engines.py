"""The commands that are built for each container engine. Scripts stand in for the engines' answers."""

import csv
import hashlib
import json
import os
from pathlib import Path

import pytest

from farm.runner.engines import ContainerSpec, Mount, choose_engine
from farm.suite.loader import load_plan
from farm.util.errors import FarmError, InputError

NO_DAEMON = "echo 'Cannot connect to the Docker daemon' >&2; exit 1"


@pytest.fixture
def choose(write, tmp_path):
    def choose(image="team/train:1", settings=None, **programs):
        for name, script in programs.items():
            write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        return choose_engine(image, {"PATH": str(tmp_path / "bin")}, settings or {}, tmp_path, tmp_path / "images")

    return choose


def command(engine, gpus=True):
    mounts = [Mount(Path("/code"), Path("/code")), Mount(Path("/farm"), Path("/farm"), read_only=True)]
    words = {"name": "n", "image": "IMAGE", "variable": "A=b", "options": ["--own"], "bash_arguments": ["c.sh"]}
    return " ".join(engine.run(ContainerSpec(mounts=mounts, gpus=gpus, read_only=False, **words))[1:])


def test_each_engines_command(choose):
    mounts = "--mount=type=bind,source=/code,destination=/code --mount=type=bind,source=/farm,destination=/farm,ro"
    start = "run --rm --name=n --network=host --ipc=host --pid=host --security-opt=label=disable --pids-limit=-1 --no-healthcheck --env=A=b"
    end = f"{mounts} --own --entrypoint=bash IMAGE c.sh"
    user = " ".join([f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={each}" for each in os.getgroups())])
    apptainer, docker, podman = choose(apptainer=""), choose(docker=""), choose(podman="")
    assert command(podman) == f"{start} --user=0:0 --device=nvidia.com/gpu=all {end}"
    assert command(podman, gpus=False) == f"{start} --user=0:0 {end}"
    assert command(docker) == f"{start} {user} --gpus=all {end}"
    assert (
        command(apptainer)
        == f"exec --cleanenv --no-mount=home,tmp,cwd --pwd=/ --env=A=b --nv {mounts} --own IMAGE bash c.sh"
    )
    assert docker.pull("docker://team/train:1")[0][1:] == ["pull", "team/train:1"]
    assert apptainer.pull("team/train:1")[0][-1] == "docker://team/train:1"


def test_rootless_docker_runs_as_its_root(choose, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    assert "--user=1000:" in command(choose(docker="echo '[name=seccomp]'"))
    assert "--user=0:0" in command(choose(docker="echo '[name=seccomp name=rootless]'"))


def test_a_path_stays_one_field():
    path = Path('/a, "b":c')
    (fields,) = csv.reader([Mount(path, path).option().removeprefix("--mount=")])
    assert fields == ["type=bind", f"source={path}", f"destination={path}"]


def test_the_first_engine_that_can_run_the_image_is_chosen(choose):
    with pytest.raises(FarmError, match="podman: not installed; docker: Cannot connect to the Docker daemon; appt"):
        choose(docker=NO_DAEMON)
    assert choose(apptainer="").name == "apptainer"
    assert choose(podman="").name == "podman"
    assert choose("train.sif").name == choose("oras://host/train").name == "apptainer"
    assert choose(settings={"FARM_CONTAINER_ENGINE": "apptainer"}).name == "apptainer"
    with pytest.raises(FarmError, match="must be podman, docker or apptainer"):
        choose(settings={"FARM_CONTAINER_ENGINE": "lxc"})


@pytest.mark.parametrize(("listed", "digest"), [(["team/train@sha256:dd"], "sha256:dd"), ([], "sha256:1d")])
def test_dockers_digest(choose, listed, digest):
    answer = json.dumps([{"Id": "sha256:1d", "RepoDigests": listed}])
    assert choose(docker=f"echo '{answer}'").find("team/train:1") == ("sha256:1d", digest)


def test_apptainers_digest_is_that_of_the_file(choose, write):
    engine, file = choose(apptainer=""), write("train.sif", "image")
    assert engine.find("train.sif") == (str(file), f"sha256:{hashlib.sha256(b'image').hexdigest()}")
    assert engine.find("team/train:1") is None
    with pytest.raises(FarmError, match="no image file"):
        engine.find("other.sif")


def test_the_key_is_inherited_and_varies_over_a_matrix(write):
    suite = """
        defaults: {container: "host:5000/base@sha256:ab", mounts: /data}
        jobs:
          - {name: a, mounts: [/models:ro], stages: [{kind: command, run: x}]}
          - {name: b, matrix: {image: [my images/x.sif, ""]}, container: "${{ matrix.image }}", stages: [{kind: command, run: x}]}
    """
    jobs = load_plan(write("s.yaml", suite)).jobs
    assert [job.container for job in jobs] == ["host:5000/base@sha256:ab", "my images/x.sif", None]
    assert jobs[0].mounts == ("/data", "/models:ro")


@pytest.mark.parametrize("image", ["--privileged", "ubuntu bash", "a;b", "{image: ubuntu}"])
def test_what_is_not_an_image_is_refused(write, image):
    with pytest.raises(InputError, match="container"):
        load_plan(write("s.yaml", f"jobs: [{{name: a, container: {image}, stages: [{{kind: command, run: x}}]}}]"))
