"""A suite, checks and scripts written for release 8a870a5 run today, and are judged against its baselines."""

import json
from pathlib import Path

import pytest

from tests.helpers.commands import farm, result_in


@pytest.fixture
def run_tonight(runs, run_suite):
    """Runs the released suite with other variables. Returns the result's stages as `job/stage`, and the run."""

    def run_tonight(env):
        ran = run_suite(Path("suite.yaml").read_text().replace("FAULT: none", env))
        jobs = result_in(ran.folder)["jobs"]
        return {f"{job['name']}/{stage['name']}": stage for job in jobs for stage in job["stages"]}, ran

    return run_tonight


def checks_of(stage):
    return {check["name"]: check["status"] for check in stage["checks"]}


def first_findings(stages):
    return {name: stage["findings"][0] for name, stage in stages.items() if stage["findings"]}


def test_a_healthy_run_passes_against_the_old_baselines(run_tonight):
    stages, ran = run_tonight("FAULT: none")
    assert first_findings(stages) == {}
    assert {stage["status"] for stage in stages.values()} == {"passed"}
    assert [name for name, stage in stages.items() if "learning" in checks_of(stage).values()] == []
    judged = {
        "model/train": ("baseline", "speed", "memory", "weights", "checkpoint", "grad_sync"),
        "model/resume": ("baseline", "resume", "state_keys"),
        "predict/infer": ("inference",),
        "script[rate=0.1]/train": ("baseline", "speed", "assert"),
        # Its loss is half as high again as in the trusted runs, so it passes only because of the old acceptance.
        "accepted/train": ("baseline",),
        "entropy/train": ("Entropy",),
        "final-loss/train": ("FinalLoss",),
    }
    for name, checks in judged.items():
        assert {check: checks_of(stages[name])[check] for check in checks} == dict.fromkeys(checks, "passed"), name
    assert stages["bounded/train"]["bounded"]
    assert "asked to stop" in ran.log("bounded")


def test_faults_fail_against_the_old_baselines_as_they_did_in_the_release(run_tonight, runs):
    stages, _ = run_tonight("FAULT: planted")
    found = first_findings(stages)
    assert {name: finding["check"] for name, finding in found.items()} == {
        "model/train": "weights",
        "predict/infer": "inference",
        "script[rate=0.1]/train": "baseline",
        "accepted/train": "baseline",
        "bounded/train": "baseline",
        "entropy/train": "Entropy",
        "final-loss/train": "FinalLoss",
    }
    assert {stages[name]["status"] for name in found} == {"regressed"}
    assert "unused.0" in found["model/train"]["message"]
    assert stages["model/train"]["last_good_run"] == runs["third"].name
    assert stages["accepted/train"]["last_good_run"] == runs["accepted"].name
    entropy, final_loss = found["entropy/train"], found["final-loss/train"]
    assert (entropy["step"], entropy["message"]) == (12, "entropy is 0.01 at step 12; expected 0.1 or more")
    assert (final_loss["step"], final_loss["series"]) == (30, "loss")
    assert final_loss["message"] == "loss ends at 1.32; expected at most 1.3"


def test_a_higher_peak_fails_against_the_old_memory_readings(run_tonight):
    stages, _ = run_tonight("HOARD_BYTES: 1200000000")
    found = first_findings(stages)
    assert {name: finding["check"] for name, finding in found.items()} == {"model/train": "memory"}


def test_a_users_check_that_sees_nothing_says_what_it_looked_for(runs):
    Path("quiet.log").write_text("".join(f"step={step} loss={1 / step}\n" for step in range(1, 31)))
    done = farm("check", "quiet.log", "--checks", '{"mine.py:Entropy": {}}', "--json")
    assert done.returncode == 1
    [finding] = json.loads(done.stdout)["jobs"][0]["stages"][0]["findings"]
    assert finding["check"] == "Entropy" and "an entropy" in finding["message"]
