import threading
import time

from tests.driver.test_retries import own_actors
from tests.helpers.commands import marked, wait_for
from tests.helpers.machine import paused

TRAINER = """
    import itertools, os, signal, sys, time, farm
    how = sys.argv[1]
    for step in itertools.count(1):
        began = time.monotonic()
        print(f"step={step} loss={9 / step}") if how == "prints" else farm.report(step, loss=9 / step)
        open(f"began.{how}", "w").close()
        time.sleep(0.05)
        if how == "times-out" and time.monotonic() - began > 5:
            raise TimeoutError("timed out")
        if os.path.exists("woken") and step >= 20:
            break
    if how == "hangs":
        time.sleep(600)
    if how == "stops":
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_pause_counts_toward_no_limit_and_hides_no_hang(run_suite, write, tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", mark := str(tmp_path))
    write("train.py", TRAINER)

    def pause():
        wait_for(lambda: len(list(tmp_path.glob("began.*"))) == 5)
        with paused(lambda: [*own_actors("Runner"), *marked(mark)]):
            time.sleep(9)
        time.sleep(0.3)
        (tmp_path / "woken").touch()

    threading.Thread(target=pause, daemon=True).start()
    ran = run_suite("""
        jobs:
          - name: j
            matrix: {how: [prints, reports, times-out, hangs, stops]}
            resources: {cpus: 1}
            stages:
              - kind: command
                run: touch ready.${{ matrix.how }}; until test $(ls ready.* | wc -l) = 5; do sleep 0.1; done
              - {kind: train, run: "python train.py ${{ matrix.how }}", stall: 2s, timeout: 8s, grace: 1s}
    """)
    prints, reports, times_out, hangs, stops = (job.stages[1] for job in ran.result.jobs)
    for stage in (prints, reports):
        assert (stage.status, stage.attempts) == ("passed", 1) and "the machine was paused for" in stage.notices[0]
    assert times_out.status == "passed" and "the machine was paused for" in times_out.attempt_log[0].message
    for stage in (hangs, stops):
        assert (stage.status, stage.attempts, stage.findings[0].code) == ("regressed", 1, "stalled")
        assert stage.findings[0].observed < 8
