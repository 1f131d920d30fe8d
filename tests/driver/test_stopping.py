import uuid

import pytest

from tests.helpers.commands import marked


@pytest.fixture
def mark(monkeypatch):
    """Every process that a job starts inherits it."""
    monkeypatch.setenv("MARK", mark := uuid.uuid4().hex)
    yield mark
    assert not marked(mark)


@pytest.mark.parametrize("launcher", ["python", "torchrun --nproc-per-node 2"])
def test_a_nan_is_gone_within_three_steps_and_its_neighbour_passes(run_suite, mark, launcher):
    ran = run_suite(f"""
        jobs:
          - name: bad
            resources: {{gpus: 2}}
            stages:
              - {{kind: train, run: {launcher} fake.py steps=600 pace=0.1 nan=20 children=1, steps: 600}}
              - {{kind: command, run: "true"}}
          - name: good
            stages: [{{kind: train, run: python fake.py pace=0.1, steps: 30}}]
    """)
    bad = ran["bad"]
    assert ran.statuses == {"bad": "regressed", "good": "passed"} and ran.result.exit_status == 1
    assert (bad.findings[0].check, bad.findings[0].step, bad.stopped_early) == ("finite", 20, True)
    assert "step=23 " not in ran.log("bad") and bad.steps_saved == 600 - bad.last_step and bad.gpu_seconds_saved > 50
    assert any("loss=nan" in line for line in bad.findings[0].log)
    assert ran["bad/command"].status == "skipped"


def test_what_ignores_sigterm_is_killed_and_a_passing_stage_leaves_nothing(run_suite, mark):
    ran = run_suite("""
        defaults: {grace: 0.3s}
        jobs:
          - {name: bad, stages: [{kind: train, run: python fake.py steps=600 pace=0.05 nan=20 children=2}]}
          - {name: good, stages: [{kind: train, run: python fake.py children=2}]}
    """)
    assert ran.statuses == {"bad": "regressed", "good": "passed"}


def test_crashes_timeouts_and_stalls(run_suite, mark):
    ran = run_suite("""
        jobs:
          - {name: raises, stages: [{kind: train, run: python fake.py crash=5 | cat}]}
          - {name: killed, stages: [{kind: command, run: kill -9 $$}]}
          - {name: one-rank, processes: 2, stages: [{kind: command, run: 'test $RANK = 1 && exit 7; sleep 600'}]}
          - {name: late, stages: [{kind: train, run: python fake.py hang=9, timeout: 3s, checks: {assert: loss < 0}}]}
          - {name: short, stages: [{kind: train, run: python fake.py, steps: 31}]}
          - {name: hangs, processes: 2, stages: [{kind: train, run: python fake.py hang=5, stall: 1s}]}
          - {name: silent, stages: [{kind: command, run: sleep 600, stall: 1s}]}
          - {name: no-loss, stages: [{kind: train, run: echo hello}]}
    """)
    assert list(ran.statuses.values()) == ["crashed"] * 4 + ["regressed"] * 4
    assert ran.says("raises") == "exit: the command exited with status 1 (ValueError: planted)"
    assert "out-of-memory" in ran.says("killed") and "rank 1 exited with status 7" in ran.says("one-rank")
    assert "timeout of 3 s" in ran.says("late") and "`loss < 0` failed" in ran.says("late")
    assert (
        all(f"rank {rank} is at" in ran.says("hangs") for rank in (0, 1))
        and "fake.py" in ran["hangs"].findings[0].detail
    )
    assert all(stage.attempts == 1 for job in ran.result.jobs for stage in job.stages)


def test_fail_fast_cancels_the_rest(run_suite, mark):
    ran = run_suite(
        """
        jobs:
          - {name: bad, resources: {gpus: 1}, stages: [{kind: train, run: python fake.py nan=9 pace=0.1}, {kind: command, run: x}]}
          - {name: running, resources: {gpus: 3}, stages: [{kind: command, run: sleep 600}]}
          - {name: waiting, resources: {gpus: 1}, stages: [{kind: command, run: sleep 600}]}
        """,
        fail_fast=True,
    )
    assert ran.statuses == {"bad": "regressed", "running": "cancelled", "waiting": "cancelled"}
    assert (ran["waiting"].attempts, ran["bad/command"].status, ran.result.exit_status) == (0, "skipped", 1)


def test_exit_after_counts_from_where_the_stage_began(run_suite, write, mark):
    write(
        "saves.py",
        """
        import pathlib, time, farm
        for step in range(1, 10_000):
            farm.report(step, loss=9 / (step + 9), note="text is left out")
            if farm.should_stop():
                time.sleep(1)
                pathlib.Path("saved").write_text(str(step))
                break
        """,
    )
    ran = run_suite("""
        jobs:
          - {name: saves, stages: [{kind: train, run: python saves.py, steps: 9999, exit_after: 15}]}
          - {name: flat, stages: [{kind: train, run: 'for i in {1..999}; do echo step=$i loss=2; sleep 0.05; done', exit_after: 9}]}
          - name: plain
            stages:
              - {kind: train, run: python fake.py}
              - {kind: resume, run: python fake.py first=11 steps=600 pace=0.2, from_step: 10, steps: 600, exit_after: 5}
    """)
    assert ran.statuses == {"saves": "passed", "flat": "regressed", "plain": "passed"}
    assert (ran.folder.parent / "saved").read_text() == "15"
    assert ran["plain/resume"].last_step in (15, 16) and not ran["plain/resume"].stopped_early


def test_a_flood_meets_its_limits_and_is_still_judged(run_suite):
    ran = run_suite("""
        jobs:
          - name: long-line
            stages: [{kind: train, run: 'head -c 300000000 /dev/zero | tr "\\0" x; echo; python fake.py nan=7'}]
          - {name: neighbour, stages: [{kind: train, run: python fake.py steps=600 pace=0.1 nan=10}]}
    """)
    assert [ran[name].findings[0].step for name in ("long-line", "neighbour")] == [7, 10] and ran[
        "neighbour"
    ].last_step < 15
    assert len(ran["long-line"].notices) == 2
    log = ran.folder / ran["long-line"].folder / "log.txt"
    assert log.stat().st_size < 257 << 20
    log.unlink()


def test_a_report_right_after_another_is_not_held_back(run_suite, write):
    write(
        "burst.py",
        "import farm, time\nfarm.report(1, loss=2.0, **{'100%': 1.0})\nfarm.report(2, loss=float('nan'))\ntime.sleep(600)",
    )
    ran = run_suite(
        "jobs: [{name: j, stages: [{kind: train, run: python burst.py, timeout: 30s, checks: {assert: 100% == 1}}]}]"
    )
    assert (ran["j"].stopped_early, ran.says("j")) == (True, "finite: loss is NaN at step 2; expected a finite loss")
