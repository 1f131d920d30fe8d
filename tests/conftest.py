import os
import shutil
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from farm.backends.ray.connection import connected
from farm.driver.options import Options
from farm.model.plan import Plan
from farm.util.environment import QUIET_RAY

# Before anything imports Ray or W&B: both call out by default.
os.environ.update(QUIET_RAY, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_MACHINE_INFO="true")
# See fewer_collections.pth.
os.environ.setdefault("TESTS_FEWER_COLLECTIONS", "1")
for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "FARM_HISTORY", "RAY_ADDRESS", "WANDB_API_KEY", "SLURM_JOB_ID"):
    os.environ.pop(name, None)
PROGRAMS = Path(__file__).with_name("programs")
SLOWEST = (
    "backends/test_nodes.py",
    "zoo/test_ranks_and_baselines.py",
    "probe/test_frameworks.py",
    "zoo/test_one_process.py",
    "revisions/test_revisions.py",
    "cli/test_running.py",
    "jobs/test_shipped.py",
)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for want of anything but a GPU")


def pytest_configure(config):
    # xdist would hand out the files with the most tests first, and those are the quick ones.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(config, items):
    """Slow files go first, so that no worker is left alone with one at the end. Files with few tests are often slow."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST)}
        items.sort(key=lambda item: (places.get(item.path, len(places)), counts[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and "needs a GPU" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PROGRAMS", str(PROGRAMS))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session")
def cluster():
    """One real Ray for all tests, with four logical GPUs."""
    with connected(Options(num_cpus=8, num_gpus=4), Plan(name="tests", folder=Path(), jobs=())):
        yield


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return tmp_path / name

    return write


@pytest.fixture
def fake(tmp_path):
    """Puts programs/fake.py, a quick stand-in for a trainer, in the suite's folder."""
    shutil.copy(PROGRAMS / "fake.py", tmp_path)


class Ran:
    def __init__(self, result, folder):
        self.result, self.folder = result, folder

    def __getitem__(self, name):
        """A stage, as `job/stage`, or a job's first."""
        job, _, stage = name.partition("/")
        stages = next(each for each in self.result.jobs if each.name == job).stages
        return next(each for each in stages if stage in ("", each.name))

    def log(self, name):
        return (self.folder / self[name].folder / "log.txt").read_text()

    def says(self, name):
        return "\n".join(f"{finding.check}: {finding.message}" for finding in self[name].findings)

    @property
    def statuses(self):
        return {job.name: job.status for job in self.result.jobs}


@pytest.fixture
def run_suite(cluster, fake, write, tmp_path):
    from farm.api.sweeps import run_plan
    from farm.suite.loader import load_plan

    def run_suite(text, **options):
        plan = load_plan(write("suite.yaml", text))
        return Ran(run_plan(plan, Options(out=tmp_path / "out", **options)), tmp_path / "out")

    return run_suite
