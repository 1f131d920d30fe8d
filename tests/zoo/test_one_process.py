"""The zoo's cases that need neither a second rank nor a baseline, in one sweep."""

from dataclasses import replace

import pytest

from tests.zoo.cases import job_for
from tests.zoo.sweeps import ONE_PROCESS, WITH_BASELINE, add_branch, assert_verdict, for_each, once, run_jobs

# A fault in a resume, convert or infer stage needs healthy stages before it. They all share those of this case.
TRUNK = next(case for case in ONE_PROCESS if case.name == "tied-weights")
BRANCHES = [case for case in ONE_PROCESS if case.checks and len(case.stages.split()) > 1]
INEXACT = [case for case in WITH_BASELINE if case.checks == ("resume",)]


@pytest.fixture(scope="module")
def results():
    return {}


def sweep(run_suite):
    jobs = {case.name: job_for(case, step_seconds=0.005) for case in ONE_PROCESS if case not in BRANCHES}
    # A resume stage writes the train stage's files again, so the healthy one needs a branch too.
    jobs[TRUNK.name] = job_for(replace(TRUNK, stages="train convert infer"), step_seconds=0.005)
    for case in [replace(TRUNK, stages="train resume"), *BRANCHES, *INEXACT]:
        add_branch(jobs[TRUNK.name], case)
    ran = run_jobs(run_suite, list(jobs.values()))
    stages = {stage["name"]: stage for stage in ran[TRUNK.name]["stages"]}
    for case in BRANCHES + INEXACT:
        ran[case.name] = as_job([stages.pop(case.name)])
    return ran | {TRUNK.name: as_job(list(stages.values()))}


def as_job(stages):
    failures = [stage["status"] for stage in stages if stage["status"] != "passed"]
    return {"status": failures[0] if failures else "passed", "stages": stages}


@for_each(ONE_PROCESS)
def test_verdict(case, run_suite, results):
    assert_verdict(case, once(results, "sweep", lambda: sweep(run_suite))[case.name])


@for_each(INEXACT)
def test_with_no_history_an_inexact_resume_gives_a_warning(case, run_suite, results):
    (stage,) = once(results, "sweep", lambda: sweep(run_suite))[case.name]["stages"]
    (warning,) = stage["warnings"]
    assert (stage["status"], warning["code"]) == ("passed", "not-exact") and case.says in warning["message"]
