import json
import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NIGHTS = ("rare-events", "first", "second", "third", "accepted", "regressed", "crashed")


@pytest.fixture
def runs(tmp_path):
    """Unpacks the released project and its FARM_HOME into the test's folder. Returns the run folders by name."""
    shutil.copytree(HERE / "project", tmp_path, dirs_exist_ok=True)
    with tarfile.open(HERE / "home.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return dict(zip(NIGHTS, sorted((tmp_path / "home" / "runs").iterdir()), strict=True))


@pytest.fixture
def stored_history(runs, tmp_path):
    """What the release's own `farm history --json` printed."""
    return json.loads((tmp_path / "home" / "history.json").read_text())
