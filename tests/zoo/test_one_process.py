"""The zoo's cases that need neither a second rank nor a baseline, in one sweep."""

from dataclasses import replace

import pytest

from tests.zoo.cases import job_for
from tests.zoo.sweeps import ONE_PROCESS, add_branch, assert_verdict, for_each, once, run_jobs

# A fault in a resume, convert or infer stage needs healthy stages before it. They all share those of this case.
TRUNK = next(case for case in ONE_PROCESS if case.name == "tied-weights")
BRANCHES = [case for case in ONE_PROCESS if case.checks and len(case.stages.split()) > 1]


@pytest.fixture(scope="module")
def results():
    return {}


def sweep(run_suite):
    jobs = {case.name: job_for(case, step_seconds=0.005) for case in ONE_PROCESS if case not in BRANCHES}
    # A resume stage writes the train stage's files again, so the healthy one needs a branch too.
    jobs[TRUNK.name] = job_for(replace(TRUNK, stages="train convert infer"), step_seconds=0.005)
    for case in [replace(TRUNK, stages="train resume"), *BRANCHES]:
        add_branch(jobs[TRUNK.name], case)
    ran = run_jobs(run_suite, list(jobs.values()))
    stages = {stage["name"]: stage for stage in ran[TRUNK.name]["stages"]}
    for case in BRANCHES:
        ran[case.name] = as_job([stages.pop(case.name)])
    return ran | {TRUNK.name: as_job(list(stages.values()))}


def as_job(stages):
    failures = [stage["status"] for stage in stages if stage["status"] != "passed"]
    return {"status": failures[0] if failures else "passed", "stages": stages}


@for_each(ONE_PROCESS)
def test_verdict(case, run_suite, results):
    assert_verdict(case, once(results, "sweep", lambda: sweep(run_suite))[case.name])
