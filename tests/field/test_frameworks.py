"""The farm's verdicts on programs that know nothing of it. `make test-field` runs these; `make test` does not.

Each fixture takes one of a new user's steps for all the selected cases at once.
"""

import os
import shlex
from pathlib import Path

import pytest

from tests.field.cases import CASES
from tests.field.project import Project

# The first test that asks for a fixture waits for every case's runs.
pytestmark = [pytest.mark.timeout(3600), pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)]
PYTHON = Path(__file__).parents[2] / os.environ.get("FIELD_VENV", ".venv-field") / "bin/python"
BASELINE_RUNS = 3


def passed(stage):
    return stage["status"] == "passed"


def describe(stage):
    findings = [f"{finding['check']}: {finding['message']}" for finding in stage["findings"]]
    return "\n".join([f"{stage['name']} {stage['status']} {stage['reason']}", *findings, f"see {stage['folder']}"])


def outcome(results, case):
    return results.get(case) or pytest.fail("not run, since an earlier step failed for this program", pytrace=False)


def with_resume(job, case):
    """The edit that a user makes next: train to the end, name the checkpoint and add a resume stage."""
    (stage,) = job["stages"]
    whole = {key: value for key, value in stage.items() if key != "exit_after"}
    train = {**whole, "checkpoint": f"{case.output_dir}/{case.checkpoint}"}
    command = f"{stage['run']} --resume {shlex.quote(f'{case.output_dir}/{case.resume_from}')}"
    return {**job, "stages": [train, {**whole, "kind": "resume", "run": command, "from_step": case.from_step}]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    assert PYTHON.exists(), f"{PYTHON} is missing; `make test-field` builds it"
    return Project(tmp_path_factory.mktemp("field"), PYTHON)


@pytest.fixture(scope="module")
def inits(request, project):
    selected = {item.callspec.params["case"] for item in request.session.items if item.module is request.module}
    return {case: project.init(case) for case in CASES if case in selected}


@pytest.fixture(scope="module")
def jobs(project, inits):
    return {case: project.written_job(case) for case, done in inits.items() if done.returncode == 0}


@pytest.fixture(scope="module")
def healthy_runs(project, jobs):
    runs = {case: [] for case in jobs}
    remaining = BASELINE_RUNS
    # --repeat stops at the first run that fails, so the jobs that passed in it go on without the others.
    while jobs and remaining:
        results = project.run(jobs, "--repeat", str(remaining))
        for case, repeats in results.items():
            runs[case] += [stages["train"] for stages in repeats]
        remaining -= len(next(iter(results.values())))
        jobs = {case: job for case, job in jobs.items() if all(map(passed, runs[case]))}
    return runs


@pytest.fixture(scope="module")
def whole_runs(project, jobs, healthy_runs):
    results = project.run({case: with_resume(job, case) for case, job in jobs.items()}, "--no-record")
    return {case: stages for case, (stages,) in results.items()}


@pytest.fixture(scope="module")
def faulty_runs(project, jobs, healthy_runs):
    # A job that fails when it is healthy would seem to catch any fault.
    trusted = {case: job for case, job in jobs.items() if all(map(passed, healthy_runs[case]))}
    return {case: stages["train"] for case, (stages,) in project.run(trusted, "--no-record", fault=True).items()}


def test_init_writes_a_suite_that_turns_no_check_off(case, project, inits):
    assert inits[case].returncode == 0, inits[case].stdout
    job = project.written_job(case)
    for level in (job, *job["stages"]):
        assert not [name for name, settings in level.get("checks", {}).items() if settings is False]


def test_three_healthy_runs_pass_unedited(case, healthy_runs):
    stages = outcome(healthy_runs, case)
    assert [stage["status"] for stage in stages] == ["passed"] * BASELINE_RUNS, describe(stages[-1])


def test_a_whole_run_and_its_checkpoint_pass_against_the_baseline(case, whole_runs):
    train = outcome(whole_runs, case)["train"]
    assert passed(train), describe(train)
    statuses = {check["name"]: check["status"] for check in train["checks"]}
    assert (statuses["baseline"], statuses["checkpoint"]) == ("passed", "passed"), describe(train)


def test_a_healthy_resume_passes(case, whole_runs):
    resume = outcome(whole_runs, case)["resume"]
    assert passed(resume), describe(resume)
    assert {check["name"]: check["status"] for check in resume["checks"]}["resume"] == "passed", describe(resume)
    # A framework may not save its random state, and a pretrained encoder may have a head that the loss does not use.
    warnings = [each for stage in outcome(whole_runs, case).values() for each in stage["warnings"]]
    assert {each["code"] for each in warnings} <= {"not-exact", "unused-head"}, warnings


def test_the_planted_fault_is_caught(case, faulty_runs):
    train = outcome(faulty_runs, case)
    assert train["status"] == "regressed", describe(train)
    # No planted fault costs time or memory, so such a finding would be luck.
    assert {finding["check"] for finding in train["findings"]} - {"speed", "memory"}, describe(train)
