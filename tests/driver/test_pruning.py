import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from farm.driver.folder_lock import own_folder
from farm.driver.pruning import prune
from farm.model.paths import RunFolder, farm_home
from farm.model.plan import Retention
from farm.model.result import JobResult, RunResult, StageResult
from farm.runner import workspace
from farm.suite.loader import load_plan
from farm.util.errors import InputError
from tests.helpers.commands import farm
from tests.helpers.machine import OWN_MOUNTS, require_own_mounts

DAY = 86400
NOTHING = Retention(keep=0)


def past(days, status="passed", suite="s", job="gpt", out=None, kept_from=None, last_good=None, **fields):
    """Leaves what a run of that many days ago would have left, and returns its id."""
    started = time.time() - days * DAY
    run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(started))}-{os.urandom(6).hex()}"
    stage = StageResult(name="train", status=status, last_good_run=last_good)
    jobs = [JobResult(name=job, status=status, stages=[stage], kept_from=kept_from)]
    fields = {"ended": None if status == "running" else started + 1, "recorded": True} | fields
    with own_folder(folder := RunFolder.for_run(run, out), run):
        folder.write_result(RunResult(run=run, suite=suite, status=status, started=started, jobs=jobs, **fields))
    job_dir(run).mkdir(parents=True)
    (job_dir(run) / "model.pt").write_bytes(os.urandom(1 << 18))
    return run


def job_dir(run):
    return farm_home() / "jobs" / run / "gpt" / "dir"


def left(part="runs"):
    return sorted(os.listdir(farm_home() / part))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def reasons(done):
    return {run.id: why for run, why in done.spared}


@pytest.mark.parametrize(
    "keep, days, staying", [(2, None, 2), (0, None, 1), (9, None, 5), (None, 3.5, 3), (4, 1.5, 4), (1, 3.5, 3)]
)
def test_each_suite_keeps_its_own_latest_runs(keep, days, staying):
    runs, rare = [past(age) for age in (5, 4, 3, 2, 1)], past(90, suite="rare")
    prune(Retention(keep=keep, older_than=days and days * DAY))
    assert left() == left("jobs") == [rare, *runs[-staying:]]


def test_the_command_says_what_it_frees_and_a_dry_run_changes_nothing():
    runs = [past(age) for age in range(12, 0, -1)]
    (farm_home() / "history.db").write_text("never opened")
    os.link(job_dir(runs[0]) / "model.pt", "best.pt")
    before = files(".")
    dry = farm("prune", "--dry-run")
    assert files(".") == before
    done = farm("prune")
    assert done.stdout == dry.stdout.replace("would remove", "removed").replace("free", "freed")
    assert 256 <= float(done.stdout.partition("removed 2 runs and freed ")[2].removesuffix(" KiB\n")) < 400
    assert files(".") == {path: data for path, data in before.items() if not {*runs[:2]} & {*path.parts}}
    bare = farm("prune", "--older-than", "30")
    assert bare.returncode == 2 and "write 30d for days" in bare.stderr
    wrong = farm("prune", "--older-than", "soon")
    assert (wrong.returncode, left()) == (2, runs[2:]) and "not a duration" in wrong.stderr


def test_last_good_runs_stay_until_their_job_is_retired():
    past(50, job="dropped"), past(9)
    good, accepted = past(8), past(7, "regressed")
    other = past(6, job="other")
    past(5, "regressed")
    failing, pull_request = past(4, "regressed", last_good=accepted), past(1, recorded=False)
    assert reasons(prune(NOTHING))[good] == "it is the last good run of gpt / train"
    assert left() == [good, accepted, other, failing, pull_request]


def test_a_job_that_has_failed_for_months_keeps_its_last_good_run():
    good, _, latest = past(100), past(50, "crashed"), past(1, "crashed")
    prune(NOTHING)
    assert left() == [good, latest]


def test_runs_that_may_be_going_stay_and_dead_ones_go():
    live, _, elsewhere, silent = (past(age, "running") for age in (29, 28, 27, 26))
    detached, fetched, on_head, damaged, latest = (past(age) for age in (25, 24, 23, 22, 1))
    for run in (elsewhere, silent):
        RunFolder.for_run(run).lock.write_text("another-host:/runs")
    for path in (path for path in farm_home().rglob("*") if {silent, live, detached} & {*path.parts}):
        os.utime(path, (0, 0))
    for run in (detached, fetched):
        RunFolder.for_run(run).remote.write_text("{}")
    RunFolder.for_run(fetched).fetched.touch()
    RunFolder.for_run(on_head).awaits_fetch.touch()
    RunFolder.for_run(damaged).result.write_text("{")
    with own_folder(RunFolder.for_run(live), live, ["gpt"]):
        assert reasons(prune(NOTHING))[live] == "it is in progress"
    assert left() == left("jobs") == [live, elsewhere, detached, on_head, damaged, latest]


def test_nothing_outside_is_touched(tmp_path, write):
    data = write("outside/data/precious.txt", "precious").parent
    past(9, out=tmp_path / "outside/out"), past(8, out=tmp_path / "outside/out")
    linked, replaced, latest = past(7), past(6), past(1)
    for folder in (job_dir(linked), RunFolder.for_run(linked).path):
        (folder / "data").symlink_to(data)
        (folder / "file").symlink_to(data / "precious.txt")
    shutil.rmtree(farm_home() / "jobs" / replaced)
    (farm_home() / "jobs" / replaced).symlink_to(data.parent)
    (farm_home() / "runs" / "20200101-000000-aa").symlink_to(data)
    (farm_home() / "runs" / "20200101-000000-bb").symlink_to("20200101-000000-bb")
    shutil.copytree(RunFolder.for_run(replaced).path, farm_home() / "runs" / f"{replaced}.copy")
    for path in (data, data.parent):
        os.utime(path, (0, 0))
    before = files("outside")
    workspace.prune(farm_home())
    assert len(prune(NOTHING).removed) == 4
    assert files("outside") == before
    assert left("jobs") == [latest] and f"{replaced}.copy" in left()


@pytest.mark.parametrize("part", ["runs", "jobs"])
def test_a_part_of_the_home_that_is_a_link_is_left(part, tmp_path):
    past(2), past(1)
    (farm_home() / part).rename("elsewhere")
    (farm_home() / part).symlink_to(tmp_path / "elsewhere")
    before = files("elsewhere")
    assert "is a link" in prune(NOTHING).notes[0]
    assert files("elsewhere") == before


def test_a_run_stays_if_something_that_is_needed_lies_in_it(write, monkeypatch, tmp_path):
    named, linked, with_history, reused, origin, _ = (past(age) for age in (9, 8, 7, 6, 5, 4))
    Path("golden").symlink_to(job_dir(linked))
    write("suite.yaml", f"checks: {{inference: {{matches: [home/jobs/{named}/gpt/dir/model.pt, golden/model.pt]}}}}")
    monkeypatch.setenv("FARM_HISTORY", f"sqlite:///{RunFolder.for_run(with_history).path}/history.db")
    latest = past(1, out=RunFolder.for_run(reused).path, kept_from=origin, suite_path="suite.yaml")
    prune(NOTHING)
    assert left() == [named, linked, with_history, reused, origin, latest]


def test_the_job_folders_of_a_runs_trials_go_with_it():
    run, trial, unknown, latest = past(4), past(3), past(2), past(1)
    shutil.move(RunFolder.for_run(trial).path, RunFolder.for_run(run).trials / "001-abc")
    shutil.rmtree(RunFolder.for_run(unknown).path)
    prune(NOTHING)
    assert left("jobs") == [unknown, latest]


def test_a_mount_is_never_entered_and_a_failure_does_not_stop_the_rest(tmp_path, write):
    require_own_mounts(tmp_path)
    mounted, *_ = (past(age) for age in (4, 3, 2, 1))
    data = write("data/precious.txt", "precious")
    (point := job_dir(mounted) / "my data").mkdir()
    script = 'mount --bind data "$1" && "$0" -m farm prune --keep 3'
    script += ' && mount --bind -o ro "$2" "$2" && "$0" -m farm prune --keep 1'
    words = [*OWN_MOUNTS, "sh", "-c", script, sys.executable, point, farm_home() / "jobs"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert f"kept {mounted}: something is mounted at {point}" in done.stdout
    assert (done.returncode, done.stderr.count("Read-only file system")) == (3, 2)
    assert data.exists() and len(left()) == 4


def test_the_suites_key_prunes_its_own_runs_after_a_run(run_suite):
    others, _, kept = [past(9, suite="other"), past(8, suite="other")], past(3, job="a"), past(2, job="a")
    said = []
    suite = "{name: s, prune: {keep: 2}, jobs: [{name: a, stages: [{kind: command, run: 'true'}]}]}"
    ran = run_suite(suite, say=said.append)
    assert left() == [*others, kept, ran.result.run]
    assert said[-1].startswith("prune: removed 1 run and freed")


@pytest.mark.parametrize("written", ["{}", "{keep: -1}", "{older_than: soon}", "{older_than: 30}", "{kep: 1}", "true"])
def test_a_wrong_key_is_refused(written, write):
    with pytest.raises(InputError, match="prune"):
        load_plan(write("s.yaml", f"{{prune: {written}, jobs: [{{name: a, stages: [{{kind: command, run: x}}]}}]}}"))
