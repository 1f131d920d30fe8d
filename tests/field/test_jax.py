"""The `farm` command's verdicts on Flax, optax, Orbax and Keras scripts that know nothing of it."""

import json
import shlex
from pathlib import Path

import pytest

from tests.field.project import Project, yaml
from tests.field.test_frameworks import PYTHON, describe

pytestmark = pytest.mark.timeout(3600)
PROGRAMS = {
    "linen": "jax_linen.py",
    "nnx": "jax_nnx.py",
    "keras-jax": "jax_keras.py",
    "keras-torch": "jax_keras.py",
}


def stage(program, case="", name="train", steps=60, from_step=None, **keys):
    # The interpreter is named in the command alone, so the farm has to find it to read the checkpoints.
    folder = f"${{{{ job.dir }}}}/{name}"
    run = f"{shlex.quote(str(PYTHON))} {PROGRAMS[program]} --output-dir {folder} --steps {steps}"
    env = {"CASE": case, "KERAS_BACKEND": program.removeprefix("keras-")}
    written = {
        "name": name,
        "kind": "train",
        "env": env,
        "checkpoint": folder + "/final.keras" * program.startswith("keras"),
        **keys,
    }
    if from_step:
        run += f" --resume ${{{{ job.dir }}}}/train --from-step {from_step}"
        written |= {"kind": "resume", "from_step": from_step, "needs": ["train"]}
    return {key: value for key, value in written.items() if value is not None} | {"run": run}


def with_resumes(program, **keys):
    resumes = [stage(program, case, name, from_step=20, **keys) for name, case in RESUMES]
    return [stage(program, **keys), *resumes]


RESUMES = [("resume", ""), ("no-optimizer", "no-optimizer")]
JOBS = {
    **{f"{program}": with_resumes(program) for program in PROGRAMS},
    **{f"{program}.frozen": [stage(program, "frozen")] for program in PROGRAMS},
    "linen.frozen-sgd": [stage("linen", "frozen-sgd", checkpoint=None)],
    "linen.masked": [stage("linen", "masked")],
    "linen.masked-sgd": [stage("linen", "masked-sgd")],
    "nnx.filtered": [stage("nnx", "filtered")],
    "keras-jax.not-trainable": [stage("keras-jax", "not-trainable")],
    "keras-jax.no-probe": [stage("keras-jax", "not-trainable", probe=False)],
    "keras-jax.no-probe-frozen": [stage("keras-jax", "frozen", probe=False)],
    "keras-jax.nan": [stage("keras-jax", "nan")],
    "linen.no-wait": [stage("linen", "no-wait")],
    "linen.no-last-save": [stage("linen", "no-last-save", steps=50)],
    "linen.goes-on": [stage("linen", steps=50), *(stage("linen", c, n, 80, from_step=50) for n, c in RESUMES)],
}


@pytest.fixture(scope="module")
def stages(request, tmp_path_factory):
    """Runs the selected tests' jobs in one suite, so that Ray starts once."""
    items = [item for item in request.session.items if "stages" in item.fixturenames]
    selected = {item.callspec.params["job"] for item in items if item.module is request.module}
    jobs = {name: {"name": name, "stages": JOBS[name]} for name in JOBS if name in selected}
    for name in (each for each in jobs if "no-probe" in each):
        jobs[name]["python"] = str(PYTHON)
    project = Project(tmp_path_factory.mktemp("jax"), PYTHON)
    return {name: runs[0] for name, runs in project.run(jobs).items()}


def check(stage, name):
    return next(each for each in stage["checks"] if each["name"] == name)


def finding(stage, name):
    assert stage["status"] == "regressed" and stage["findings"][0]["check"] == name, describe(stage)
    return stage["findings"][0]


@pytest.mark.parametrize("job", PROGRAMS)
def test_a_healthy_run_passes_with_its_weights_and_checkpoint_read(stages, job):
    train = stages[job]["train"]
    assert (train["status"], train["warnings"], train["last_step"]) == ("passed", [], 60), describe(train)
    assert [check(train, name)["status"] for name in ("weights", "checkpoint", "loss_drop")] == ["passed"] * 3
    assert not check(train, "checkpoint")["note"] and not train["notices"]
    assert Path(train["checkpoint"]).name in ("60", "step_60", "final.keras")


@pytest.mark.parametrize("job", [*PROGRAMS, "linen.goes-on"])
def test_a_resume_passes_unless_it_drops_the_optimizers_state(stages, job):
    healthy, dropped = stages[job]["resume"], stages[job]["no-optimizer"]
    assert (healthy["status"], check(healthy, "resume")["status"]) == ("passed", "passed"), describe(healthy)
    if job in ("linen", "nnx"):
        assert check(healthy, "resume")["note"] == "the weights in the checkpoint of step 40 equal the original's"
    found = finding(dropped, "resume")
    assert found["code"] == "state-not-restored" and "not restored: the optimizer" in found["message"]
    assert dropped["causes"][0]["where"] == "the optimizer"


@pytest.mark.parametrize("job", [name for name in JOBS if "frozen" in name])
def test_a_frozen_layer_is_named(stages, job):
    names = finding(stages[job]["train"], "weights")["observed"]
    assert sorted(name.replace("/", ".").split(".")[-2:] for name in names) == [["body", "bias"], ["body", "kernel"]]


@pytest.mark.parametrize(
    "job", ["linen.masked", "linen.masked-sgd", "nnx.filtered", "keras-jax.not-trainable", "keras-jax.no-probe"]
)
def test_freezing_that_is_meant_passes(stages, job):
    train = stages[job]["train"]
    assert (train["status"], train["warnings"], check(train, "weights")["status"]) == ("passed", [], "passed")


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ("linen.no-wait", "is half-written"),
        ("linen.no-last-save", "is of step 40; expected the last, 50"),
        ("keras-jax.nan", "1 non-finite tensor after step 60: body.bias"),
    ],
)
def test_a_bad_final_checkpoint_fails(stages, job, said):
    assert said in finding(stages[job]["train"], "checkpoint")["message"]


def test_a_new_mask_fails_against_the_last_good_run_which_was_uploaded_as_final(tmp_path):
    project, wandb = Project(tmp_path, PYTHON), {"project": "p", "mode": "offline", "checkpoint": True}
    for case in ("", "masked"):
        (tmp_path / "case").write_text(case)
        train = stage("linen") | {"env": {}}
        train["run"] = f"CASE=$(cat case) {train['run']}"
        yaml.dump({"name": "s", "wandb": wandb, "jobs": [{"name": "j", "stages": [train]}]}, tmp_path / "farm.yaml")
        done = project.farm("run", "farm.yaml", "--out", f"out{case}")
        assert done.returncode == bool(case), done.stdout
    (found,) = json.loads((tmp_path / "outmasked/result.json").read_text())["jobs"][0]["stages"][0]["findings"]
    assert "newly frozen: params.body.bias, params.body.kernel" in found["message"]
    (log,) = (tmp_path / "out").rglob("*.wandb")
    sent = log.read_bytes()
    assert b"final" in sent and b"default/_METADATA" in sent and b"40/default" not in sent
