"""The zoo's cases that need two ranks, in one sweep, and those that need a baseline."""

import shutil
from dataclasses import replace

import pytest

from tests.zoo.cases import job_for
from tests.zoo.sweeps import WITH_BASELINE, WITH_RANKS, assert_verdict, for_each, once, run_jobs

# These margins are far wider than the benchmark's, so that a busy machine cannot change a verdict. The evaluations
# still raise the mean step time ninefold, so a check that counted them would fail.
STALL = "20s"
TIMES = {"STEP_SECONDS": 0.02, "SLOWDOWN": 30, "EVALUATION_SECONDS": 2.5}
SPEED = {"slowdown": 5}


@pytest.fixture(scope="module")
def results():
    return {}


def with_long_stall(case):
    job = job_for(case, step_seconds=0.005)
    return job | {"stages": [stage | {"stall": STALL} if "stall" in stage else stage for stage in job["stages"]]}


@for_each(WITH_RANKS)
def test_verdict_on_two_ranks(case, run_suite, results):
    jobs = once(results, "ranks", lambda: run_jobs(run_suite, [with_long_stall(each) for each in WITH_RANKS]))
    assert_verdict(case, jobs[case.name])


def run_night(run_suite, case, planted):
    """Every case has the same job name here, so that three healthy nights give all of them their baseline."""
    job = job_for(case, planted=planted)
    job |= {"name": "nightly", "env": job["env"] | TIMES, "checks": {"speed": SPEED}}
    return run_jobs(run_suite, [job])["nightly"]


@for_each(WITH_BASELINE)
def test_verdict_against_a_baseline(case, run_suite, results, tmp_path, monkeypatch):
    def seed():
        monkeypatch.setenv("FARM_HISTORY", str(tmp_path / "seeded.db"))
        # One trusted resume is enough to show that the script resumes exactly.
        cases = [replace(case, stages=stages) for stages in ("train", "train", "train resume")]
        nights = [run_night(run_suite, each, planted=False) for each in cases]
        assert [night["status"] for night in nights] == ["passed"] * 3, nights
        return tmp_path / "seeded.db"

    # A case that passes becomes trusted, so each gets its own copy of the history.
    monkeypatch.setenv("FARM_HISTORY", str(shutil.copy(once(results, "history", seed), tmp_path / "history.db")))
    job = run_night(run_suite, case, planted=True)
    assert_verdict(case, job)
    if not case.checks:
        checks = {check["name"]: check["status"] for check in job["stages"][0]["checks"]}
        assert checks["baseline"] == checks["speed"] == "passed"
