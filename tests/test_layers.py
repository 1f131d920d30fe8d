"""`make lint` holds the layers. These tests plant imports in a copy of the source, to show that it would notice."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("file", "planted", "complaint"),
    [
        ("farm/series/planted.py", "import farm.model.plan", None),
        ("farm/series/planted.py", "import farm.driver.sweep", "farm.series is not allowed to import farm.driver"),
        (
            "farm/checks/planted.py",
            "def f():\n    import farm.readers.log",
            "farm.checks is not allowed to import farm.readers",
        ),
        ("farm/runner/planted.py", "import ray", "farm.runner.planted -> ray"),
        ("farm/loose.py", "", "farm.loose"),
    ],
)
def test_only_downward_imports_pass(tmp_path, file, planted, complaint):
    leave_out = shutil.ignore_patterns("__pycache__", "checks", "jobs")
    for source, target in (("farm", "farm"), ("checks", "farm/checks"), ("jobs", "farm/jobs")):
        shutil.copytree(REPOSITORY / source, tmp_path / target, ignore=leave_out)
    shutil.copy(REPOSITORY / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text(planted + "\n")
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], capture_output=True, text=True
    )
    assert done.returncode == bool(complaint) and (complaint or "0 broken") in " ".join(done.stdout.split()), (
        done.stdout
    )
