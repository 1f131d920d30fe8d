"""Jobs in real Podman containers, through the `farm` command. Only the JAX case needs the field environment."""

import json
import os
import shutil
import subprocess
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.backends.local_cluster import LocalCluster, free_port
from tests.field.project import PROGRAMS
from tests.field.test_frameworks import PYTHON
from tests.helpers.commands import farm, marked, result_in, start_farm, wait_for
from tests.helpers.podman import PACKAGES, own_podman
from tests.revisions.repository import Repository

SAVES_ON_SIGTERM = """
import signal, time
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
for step in range(1, 10_000):
    print(f"step={step} loss={1 / step}")
    time.sleep(0.02)
    if signals:
        time.sleep(1)
        print(f"saved after {len(signals)} signal")
        break
"""


@pytest.fixture(scope="module")
def podman():
    with own_podman() as podman:
        files = {"/opt/allows.sh": "#!/bin/bash\npython fake.py crash=5 || true\npython fake.py\n"}
        podman.make_image("localhost/python", files, python=True, BOTH="image", PYTHONPATH="/opt/own")
        podman.make_image("localhost/bare")
        yield podman


def job(run, kind="command", stage=None, **keys):
    return {"container": "localhost/python", "stages": [{"kind": kind, "run": run, **(stage or {})}], **keys}


def suite_of(**jobs):
    Path("s.yaml").write_text(json.dumps({"jobs": [{"name": name, **keys} for name, keys in jobs.items()]}))
    return "s.yaml"


def stages():
    """Each job's last stage, with its log and what its findings say."""
    found = {each["name"]: each["stages"][-1] for each in result_in("out")["jobs"]}
    for stage in found.values():
        stage["log"] = Path("out", stage["folder"], "log.txt").read_text()
        stage["says"] = " ".join(f"{each['code']}: {each['message']}" for each in stage["findings"])
    return found


def run(env, **jobs):
    farm("run", suite_of(**jobs), "--out", "out", "--num-cpus", 2, "--num-gpus", 2, env=env)
    return stages()


def test_what_a_command_sees_inside(podman, write, fake, tmp_path, tmp_path_factory):
    data, outputs, linked, hidden = (tmp_path_factory.mktemp(name) for name in ("data", "outputs", "linked", "hidden"))
    (odd := data / 'a, "b":c').mkdir()
    for folder in (odd, linked):
        (folder / "file").write_text("data ")
    Path("link").symlink_to(linked)
    with zipfile.ZipFile("extra-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "print('installed')")
        wheel.writestr("extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        wheel.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("extra-1.0.dist-info/RECORD", "")
    with_pip = {"mounts": f"{PACKAGES}:ro", "env": {"PYTHONPATH": str(PACKAGES)}}
    token = "a$HOME '\"é\n\udcff"
    write("dump.py", "import json, os; json.dump(dict(os.environ), open('variables.json', 'w'))")
    meet = "touch /tmp/$RANK; until [[ -e /tmp/0 && -e /tmp/1 ]]; do sleep 0.1; done; cat /tmp/set-up ~/set-up"
    given = {"TOKEN": token, "OTHER": "another-secret", "PLAIN": "a b", "BOTH": "node", "CERTS": str(hidden)}
    found = run(
        podman.env | given | {"PYTHONPATH": str(hidden)},
        variables=job("env && python dump.py", secrets=["TOKEN"], env={"my.name": "$x"}, resources={"gpus": 2}),
        folders=job(
            f"cat {data}/*/file link/file; ! touch {data}/*/file 2>&- && test ! -e {hidden} && echo [1] >{outputs}/o.json",
            "infer",
            {"outputs": f"{outputs}/o.json"},
            container="localhost/bare",
            mounts=f"{odd}:ro",
            secrets=["OTHER"],
        ),
        ranks=job(meet, container="localhost/bare", processes=2, setup="echo $container | tee /tmp/set-up >~/set-up"),
        setup=job("python -m extra", setup="python -m pip install --no-index *.whl", **with_pip),
        packages=job("python -m extra", packages="--no-index extra-1.0-py3-none-any.whl", **with_pip),
        home=job("echo [1] >~/o.json", "infer", {"outputs": "~/o.json"}, container="localhost/bare"),
    )
    assert {name: each["says"] for name, each in found.items() if each["status"] != "passed"} == {}
    seen = json.loads(Path("variables.json").read_text())
    assert [seen[name] for name in ("TOKEN", "PLAIN", "BOTH")] == [token, "a b", "image"]
    assert "my.name=$x" in found["variables"]["log"].splitlines()
    assert sorted(seen["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
    assert seen["PYTHONPATH"].endswith("/boot:/opt/own") and not {"OTHER", "CERTS"} & seen.keys()
    assert found["folders"]["log"] == "data data "
    assert found["ranks"]["log"].count("podman") == 4
    assert all(found[name]["log"].endswith("installed\n") for name in ("setup", "packages"))
    assert podman.containers() == []


def test_verdicts_are_those_that_the_node_would_give(podman, write, fake):
    write("saves.py", SAVES_ON_SIGTERM)
    found = run(
        podman.env,
        hidden=job("python fake.py crash=5\necho done", "train"),
        allowed=job("/opt/allows.sh", "train"),
        left=job("python fake.py steps=9000 pace=0.02 &\nsleep 3", "train"),
        helper=job("sleep 600 &\npython fake.py | tee /tmp/log", "train"),
        stall=job("python fake.py hang=5", "train", stall="2s"),
        bounded=job("python saves.py", "train", {"exit_after": 20}),
        signal=job("python -c 'import os; os.kill(os.getpid(), 11)'"),
        status=job("exit 125", container="localhost/bare"),
    )
    passed = {name for name, stage in found.items() if stage["status"] == "passed"}
    assert passed == {"allowed", "helper", "bounded"}, {name: stage["says"] for name, stage in found.items()}
    assert "ValueError: planted" in found["hidden"]["says"] and "left-running" in found["left"]["says"]
    assert "fake.py:26" in found["stall"]["says"] and "SIGSEGV" in found["signal"]["says"]
    assert found["bounded"]["log"].endswith("saved after 1 signal\n")
    assert found["status"]["status"] == "crashed"
    assert podman.containers() == []


def test_what_the_image_or_the_node_lacks_is_an_error(podman):
    podman.make_image("localhost/no-bash", PATH="/nowhere")
    absent = f"127.0.0.1:{free_port()}/absent"
    found = run(
        podman.env,
        pull=job("true", container=absent),
        bash=job("true", "train", container="localhost/no-bash"),
        python=job("true", container="localhost/bare", python="3.12"),
        mount=job("true", mounts="/no/such/data:/data"),
        setup=job("true", container="localhost/bare", setup="touch /bin/tool"),
    )
    assert found.pop("setup")["status"] == "crashed"
    assert [(stage["status"], stage["attempts"]) for stage in found.values()] == [("error", 1)] * 4
    assert f"could not pull the image {absent}" in found["pull"]["says"] and "refused" in found["pull"]["says"]
    assert "could not start localhost/no-bash" in found["bash"]["says"] and "not found" in found["bash"]["says"]
    assert "no interpreter 'python3.12'" in found["python"]["says"] and "/no/such/data" in found["mount"]["says"]
    assert "the same path inside" in found["mount"]["says"]
    assert podman.containers() == []


def test_a_changed_digest_and_its_packages_are_among_the_changes(podman, fake):
    digests = []
    for version, nan in ((1, 0), (2, 9)):
        files = {f"/opt/own/library-{version}.dist-info/METADATA": ""}
        digests.append(podman.make_image("localhost/moving", files, python=True, NAN=nan, PYTHONPATH="/opt/own"))
        trains = job("python fake.py", "train", container="localhost/moving")
        stage, setup = run(podman.env, j=trains, setup=trains | {"setup": "test $NAN = 0"}).values()
    old, new = (f"localhost/moving@{digest}" for digest in digests)
    assert (stage["status"], stage["changes"]) == ("regressed", [f"container image {old} -> {new}", "library 1 -> 2"])
    assert (setup["status"], setup["changes"]) == ("crashed", [f"container image {old} -> {new}"])


def test_compare_runs_each_revisions_copy_with_its_data(podman, fake, tmp_path):
    repository = Repository(tmp_path / "repo")
    suite = {"jobs": [{"name": "j", **job("cat ../data/file && python ../fake.py $(<../flags)", "train")}]}
    repository.commit({"ci/s.yaml": json.dumps(suite), "fake.py": Path("fake.py").read_text(), "flags": ""})
    (repository.path / "data").mkdir()
    (repository.path / "data/file").touch()
    (repository.path / "flags").write_text("shift=1.2")
    done = farm("compare", "repo/ci/s.yaml", "HEAD", "--out", "out", env=podman.env)
    assert done.returncode == 1 and "above-band" in stages()["j"]["says"], done.stdout


def test_orbax_checkpoints_are_read_with_the_images_libraries(podman):
    (packages,) = PYTHON.parents[1].glob("lib/python*/site-packages")
    podman.make_image("localhost/jax", python=True, PYTHONPATH=packages)
    command = f"python {PROGRAMS}/jax_linen.py --output-dir ${{{{ job.dir }}}}/a --steps 60"
    keys = {"container": "localhost/jax", "mounts": [f"{packages}:ro", f"{PROGRAMS}:ro"]}
    trains = job(command, "train", {"checkpoint": "${{ job.dir }}/a"}, **keys)
    healthy, frozen = run(podman.env, healthy=trains, frozen=trains | {"env": {"CASE": "frozen"}}).values()
    assert (healthy["status"], frozen["status"]) == ("passed", "regressed"), healthy["says"]
    assert frozen["findings"][0]["check"] == "weights"


def test_a_stage_on_two_nodes(podman, fake, monkeypatch):
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    command = "echo $container $RANK >${{ job.dir }}/$RANK; python fake.py"
    both = job(command, "train", {"resources": {"gpus": 1, "nodes": 2}})
    both["stages"].append({"kind": "command", "run": "cat ${{ job.dir }}/*"})
    with closing(LocalCluster(workers=2)) as cluster:
        done = farm("run", suite_of(j=both), "--out", "out", "--address", cluster.address, env=cluster.env)
    assert (done.returncode, stages()["j"]["log"]) == (0, "podman 0\npodman 1\n"), done.stdout


def test_a_stop_while_the_container_starts_does_not_wait_for_the_grace(podman, write, tmp_path):
    slow = f'#!/bin/sh\n[ $1 = run ] && touch {tmp_path}/starting && sleep 3\nexec {shutil.which("podman")} "$@"'
    write("bin/podman", slow).chmod(0o755)
    suite = suite_of(j=job("true", container="localhost/bare", setup="sleep 6000", grace="1h"))
    driver = start_farm("run", suite, "--out", "out", env=podman.env | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    wait_for(Path("starting").exists)
    driver.terminate()
    assert (driver.wait(), podman.containers()) == (130, [])


@contextmanager
def through(client, podman):
    """Podman's service answers Docker's client, and like Docker's daemon starts containers outside the farm's tree."""
    if client == "podman":
        yield podman.env
        return
    if not shutil.which("docker"):
        pytest.skip("needs Docker's client")
    socket = podman.folder / "service.sock"
    service = subprocess.Popen(["podman", "system", "service", "-t0", f"unix://{socket}"], env=os.environ | podman.env)
    try:
        wait_for(socket.exists)
        yield {"FARM_CONTAINER_ENGINE": "docker", "DOCKER_HOST": f"unix://{socket}", "DOCKER_CONTEXT": ""}
    finally:
        service.terminate()
        service.wait()


@pytest.mark.parametrize("client", ["podman", "docker"])
def test_a_killed_container_is_tried_again_and_a_killed_driver_leaves_none(podman, write, tmp_path, client):
    write("saves.py", SAVES_ON_SIGTERM)
    stubborn = job("trap '' TERM; echo >>begun; env -i sleep 600 & sleep 600", container="localhost/bare")
    suite = suite_of(bounded=job("python saves.py", "train", {"exit_after": 20}), stubborn=stubborn)
    with through(client, podman) as env:
        driver = start_farm("run", suite, "--out", "out", "--num-cpus", 2, env=env | {"MARK": str(tmp_path)})
        try:
            wait_for(lambda: Path("begun").exists() and result_in("out")["jobs"][0]["stages"][0]["status"] == "passed")
            podman("kill", *podman.containers())
            wait_for(lambda: Path("begun").read_text() == "\n\n")
            (name,) = podman.containers()
            first = psutil.Process(int(podman("inspect", "--format={{.State.Pid}}", name)))
            inside = [first, *first.children(recursive=True)]
        finally:
            driver.kill()
            driver.wait()
        wait_for(lambda: not (podman.containers() or marked(str(tmp_path)) or psutil.wait_procs(inside, 0)[1]))
    found = stages()
    assert found["bounded"]["log"].endswith("saved after 1 signal\n")
    assert found["stubborn"]["attempt_log"][0]["message"] == "its container was killed"
