"""`checkpoint` reads what the real Orbax, Flax and Keras write, with the Python that wrote it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.artifacts.test_jax_formats import inspected
from tests.field.test_frameworks import PYTHON
from tests.helpers.judging import report, said

ORBAX = ["standard", "zarr3", "manager", "v1", "flax"]
KERAS = ["float32.keras", "bfloat16.keras", "unzipped", "legacy.h5", "model.weights.h5"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    subprocess.run([PYTHON, Path(__file__).parents[1] / "programs/jax_checkpoints.py"], cwd=folder, check=True)
    return folder


@pytest.fixture(autouse=True)
def jobs_python(monkeypatch, own_folder):
    monkeypatch.setenv("PATH", f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}")


def verdict_on(path, damage=lambda _: None):
    def write():
        damage(Path((shutil.copytree if path.is_dir() else shutil.copy)(path, Path(path.parent.name + path.name))))

    return inspected(write, kind="convert", checkpoint=path.parent.name + path.name)[0]


@pytest.mark.parametrize("name", [*ORBAX, *KERAS, "state.msgpack"])
def test_every_array_is_read(saved, name):
    whole = verdict_on(saved / "whole" / name)
    assert (whole.status, report(whole, "checkpoint").note) == ("passed", ""), said(whole, "checkpoint")
    (found,) = verdict_on(saved / "nan" / name).findings
    assert found.code == "not-finite" and len(found.observed) == 1, found.message
    assert found.observed[0].endswith("head.bias" if name in KERAS else ".w")


@pytest.mark.parametrize("name", ORBAX)
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 5000)], ids=["removed", "cut"])
def test_an_array_whose_data_is_not_all_there_fails(saved, name, damage):
    def damage_largest(folder):
        damage(max((each for each in folder.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size))

    message = said(verdict_on(saved / "whole" / name, damage_largest), "checkpoint")
    assert "is damaged or cut short (the array" in message and "big cannot be read" in message
