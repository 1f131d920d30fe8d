from pathlib import Path

import pytest

from farm.api.run_lookup import run_id
from farm.api.sweeps import plan_for, run_plan
from farm.driver.options import Options
from farm.history.store import History
from farm.model.paths import RunFolder
from farm.util.errors import InputError

SUITE = """
    jobs:
      - {name: first, stages: [{kind: command, run: ls first-fixed}]}
      - {name: good, stages: [{kind: train, run: python fake.py}]}
      - {name: last, stages: [{kind: command, run: ls last-fixed}]}
"""


def rerun(*select, interrupted=False, **flags):
    options = Options(out=Path("out"), **flags)
    if interrupted:
        options.interruption.request("interrupted")
    result = run_plan(plan_for(Path("suite.yaml"), select, options, rerun_failed=True), options)
    assert RunFolder(Path("out")).read_result() == result
    return result


def statuses(result):
    return [job.status for job in result.jobs]


def test_reruns_into_one_folder_keep_the_other_jobs(run_suite, write):
    original = run_suite(SUITE).result
    files = {file: file.read_bytes() for file in Path("out/stages/good/train").iterdir()}
    assert {"log.txt", "charts.json"} <= {file.name for file in files}

    result = rerun(interrupted=True)
    assert (statuses(result), result.exit_status) == (["cancelled", "passed", "cancelled"], 130)
    assert statuses(second := rerun()) == ["crashed", "passed", "crashed"]

    write("first-fixed", "")
    third = rerun("first", repeat=2)
    assert (statuses(third), third.exit_status) == (["passed", "passed", "crashed"], 1)
    assert [job.kept_from for job in third.jobs] == [None, original.run, second.run]
    assert "No such file" in Path("out/stages/last/command/log.txt").read_text()

    write("last-fixed", "")
    result = rerun()
    assert (result.exit_status, [job.kept_from for job in result.jobs]) == (0, [third.run, original.run, None])
    assert [run_id("out", jobs) for jobs in (["good"], ["last"], [])] == [original.run, result.run, result.run]
    assert result.jobs[1].stages == original.jobs[1].stages
    assert f"not run again, but kept from run {original.run}: good" in result.notices
    assert Path("out/stages/last/command/log.txt").read_text() == "last-fixed\n"
    assert "good / train: loss" in Path("out/report.html").read_text()
    assert Path("out/junit.xml").read_text().count("<testcase") == 3
    stored = [stage.job for stage in History().recent(99) if stage.status == "passed"]
    assert sorted(stored) == ["first", "first", "good", "last"]

    with pytest.raises(InputError, match="every one passed"):
        rerun()
    assert files == {file: file.read_bytes() for file in files}


def test_a_job_that_the_suite_has_lost_is_not_kept_and_a_plain_run_keeps_nothing(run_suite, write):
    run_suite(SUITE)
    write("suite.yaml", SUITE.replace("name: last", "name: renamed"))
    assert [job.name for job in rerun().jobs] == ["first", "good"] and not Path("out/stages/last").exists()
    assert run_suite("jobs: [{name: j, stages: [{kind: command, run: ls}]}]").statuses == {"j": "passed"}
    assert not Path("out/stages/good").exists()
