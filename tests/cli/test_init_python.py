"""Which Python `farm init` runs a command with."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from farm.api.one_stage import shell_python
from farm.suite.loader import load_plan


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An activated virtual environment that does not hold the farm."""
    venv.create(tmp_path / "env", symlinks=True)
    monkeypatch.setenv("PATH", f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "env"


def add_package(environment, name):
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / f"{name}-1.0.dist-info").mkdir()
    (packages / f"{name}.py").touch()


def test_the_trial_and_the_suite_use_the_activated_training_environment(environment, write):
    add_package(environment, "jax")
    write("train.py", "import jax\nfor step in range(1, 21): print(f'step={step} loss={1 / step}')")
    farm = Path(sys.executable).with_name("farm")
    done = subprocess.run([farm, "init", "--", "python", "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load_plan(Path("farm.yaml")).jobs[0].python == str(environment / "bin/python")


def test_the_farms_own_python_is_not_named():
    assert shell_python(["python", "train.py"]) is None


def test_a_python_with_no_framework_is_passed_over(environment):
    add_package(environment, "requests")
    assert shell_python(["python", "train.py"]) is None


def test_a_command_that_names_its_interpreter_needs_no_other(environment):
    add_package(environment, "torch")
    assert shell_python(["torchrun", "train.py"]) == str(environment / "bin/python")
    assert shell_python(["/opt/other/bin/python3.11", "train.py"]) is None
