import threading
from pathlib import Path

import psutil
import pytest

from farm.history import open_history
from tests.helpers.commands import wait_for


def own_actors(kind):
    def title(process):
        try:
            return " ".join(process.cmdline())
        except psutil.Error:
            return ""

    return [each for each in psutil.Process().children(recursive=True) if title(each).startswith(f"ray::{kind}")]


def kill_when(file, kind):
    def kill():
        wait_for(file.exists)
        for actor in own_actors(kind):
            actor.kill()

    threading.Thread(target=kill, daemon=True).start()


SECOND_STAGE = """
    jobs:
      - name: j
        stages:
          - {kind: command, name: first, run: "echo kept > ${{ job.dir }}/first"}
          - kind: train
            steps: 30
            run: |
              test $(cat ${{ job.dir }}/first) = kept && test ! -e ${{ job.dir }}/half || exit 1
              echo spoilt >> ${{ job.dir }}/%s
              echo $FARM_CHANNEL $__farm_folder >> folders
              test -e began || { touch began; python fake.py hang=9; }
              python fake.py
"""


@pytest.mark.parametrize(("written", "first_attempts"), [("half", 1), ("first", 2)])
def test_a_lost_runner_is_retried_from_a_clean_stage(run_suite, tmp_path, written, first_attempts):
    kill_when(tmp_path / "began", "Runner")
    ran = run_suite(SECOND_STAGE % written)
    stage = ran["j/train"]
    assert (stage.status, stage.flaky, ran["j/first"].attempts) == ("passed", False, first_attempts)
    assert (stage.attempt_log[0].status, stage.attempt_log[-1].status) == ("error", "passed")
    assert (ran.folder / stage.folder / "attempt-1" / "log.txt").exists()
    folders = (tmp_path / "folders").read_text().split()
    assert len(folders) == 4
    wait_for(lambda: not any(Path(folder).exists() for folder in folders), 30)


def test_a_restarted_monitor_counts_every_event_once(run_suite, tmp_path):
    kill_when(tmp_path / "half", "Monitor")
    ran = run_suite("""
        jobs:
          - name: j
            matrix: {nan: [0, 45]}
            stages:
              - kind: train
                run: python fake.py steps=20; sleep 1; touch half; python fake.py first=21 steps=60 pace=0.05 nan=${{ matrix.nan }}
                checks: {progress: {values: 60}}
    """)
    good, bad = (job.stages[0] for job in ran.result.jobs)
    assert (good.status, good.attempts, bad.status, bad.findings[0].step) == ("passed", 1, "regressed", 45)
    assert next(check.judged for check in good.checks if check.name == "finite") == 120


def test_a_port_clash_is_retried_and_a_failure_only_on_request(run_suite):
    ran = run_suite("""
        jobs:
          - name: clash
            stages: [{kind: command, run: 'python -c "import socket as s; a, b = s.socket(), s.socket(); a.bind((\\"127.0.0.1\\", 0)); b.bind(a.getsockname())"'}]
          - name: flaky
            retry_failures: 1
            stages: [{kind: train, run: 'test -e again || { touch again; export NAN=3; }; python fake.py'}]
          - {name: broken, retry_failures: 1, stages: [{kind: train, run: python fake.py nan=3}]}
    """)
    assert ran.statuses == {"clash": "error", "flaky": "passed", "broken": "regressed"}
    assert [ran[name].attempts for name in ran.statuses] == [3, 2, 2] and ran["flaky"].flaky
    with open_history(None) as history:
        clash = next(stage for stage in history.stages_of("last") if stage.job == "clash")
    assert (clash.status, clash.trusted, clash.reason) == ("error", False, ran["clash"].findings[0].message)
