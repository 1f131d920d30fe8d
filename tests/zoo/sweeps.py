"""Runs the zoo's cases for the tests, with as few imports of torch as possible, since those are most of the cost."""

import json

import pytest

from tests.helpers.commands import result_in
from tests.zoo.cases import CAUSES, DIR, FAULTS, HEALTHY, first_finding, is_caught, is_explained, job_for

CASES = FAULTS + HEALTHY
WITH_BASELINE = [case for case in CASES if case.baseline]
WITH_RANKS = [case for case in CASES if any("processes" in stage for stage in job_for(case)["stages"])]
ONE_PROCESS = [case for case in CASES if case not in WITH_BASELINE + WITH_RANKS]
# Nothing that the probe records shows these, so their cause must be `unknown`.
UNEXPLAINED = ("stale-rollout-weights", "slower")


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def run_jobs(run_suite, jobs):
    """Runs one sweep, and returns the jobs of its result.json by name."""
    ran = run_suite(json.dumps({"name": "zoo", "jobs": jobs}))
    return {job["name"]: job for job in result_in(ran.folder)["jobs"]}


def once(results, name, sweep):
    """Runs a sweep for the first test that needs it. A fixture cannot, because `run_suite` lasts for one test."""
    if name not in results:
        results[name] = None
        results[name] = sweep()
    assert results[name], "the sweep failed in an earlier test"
    return results[name]


def add_branch(job, case):
    """Adds the case's last stage to a healthy job. It works on its own copy of what the earlier stages left."""
    *_, before, last = job_for(case)["stages"]
    folder = f"{DIR}/{case.name}"
    stage = json.loads(json.dumps(last).replace(DIR, folder))
    stage["run"] = f"mkdir {folder} && cp {DIR}/*.* {folder} && {stage['run']}"
    job["stages"].append(stage | {"name": case.name, "needs": [before["kind"]], "env": {"FAULT": case.name}})


def assert_verdict(case, job):
    """A fault must be caught by its own check with its own words, and a look-alike must pass."""
    outcome = [(stage["name"], stage["status"], stage["reason"], stage["findings"]) for stage in job["stages"]]
    assert is_caught(case, job) if case.checks else job["status"] == "passed", outcome
    if case.name in CAUSES:
        causes = first_finding(job)[0]["causes"]
        assert causes[0]["part"] == "unknown" if case.name in UNEXPLAINED else is_explained(case, job), causes
