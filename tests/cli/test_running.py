import os
import pty
import signal
import subprocess
import uuid
from contextlib import suppress

import pytest

from tests.helpers.commands import FARM, farm, folders_of, marked, result_in, start_farm, wait_for

LONG = """
    name: s
    concurrency: one
    jobs:
      - {name: quick, stages: [{kind: command, run: echo done}]}
      - {name: long, stages: [{kind: train, run: "python fake.py children=1 steps=${STEPS:-4000} pace=0.05"}]}
"""


def started(write, out="out"):
    mark = uuid.uuid4().hex
    driver = start_farm("run", write("s.yaml", LONG), "--out", out, env={"MARK": mark})

    def under_way():
        with suppress(FileNotFoundError):
            quick, long = (job["stages"][0] for job in result_in(out)["jobs"])
            return quick["status"] == "passed" and long["last_step"]

    wait_for(under_way)
    return driver, mark


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything_and_writes_the_reports(write, fake, number):
    driver, mark = started(write)
    # Ctrl-C goes to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)
    output = driver.communicate()[0]
    assert driver.returncode == 130 and "Traceback" not in output
    assert [job["status"] for job in result_in("out")["jobs"]] == ["passed", "cancelled"]
    assert {"junit.xml", "report.html"} <= set(os.listdir("out"))
    wait_for(lambda: not marked(mark), 20)


def test_after_sigkill_nothing_survives_and_nothing_says_passed(write, fake):
    driver, mark = started(write)
    folders = folders_of(marked(mark))
    assert len(folders) >= 2 and all(folder.stat().st_mode & 0o777 == 0o700 for folder in folders)
    driver.kill()
    driver.wait()
    wait_for(lambda: result_in("out")["status"] == "error" and not marked(mark), 60)
    wait_for(lambda: not any(folder.exists() for folder in folders), 60)
    status = farm("status")
    assert status.returncode == 3 and "its driver died" in status.stdout
    again = farm("run", "s.yaml", "--out", "out", "--rerun-failed", env={"STEPS": "20"})
    assert again.returncode == 0 and [job["name"] for job in result_in("out")["jobs"]] == ["quick", "long"]


def test_status_logs_concurrency_and_stop(write, fake):
    older, _ = started(write)
    assert "running   long / train" in farm("status").stdout and "step=1 " in farm("logs", "out", "long").stdout
    assert "another run is using" in farm("run", "s.yaml", "--out", "out").stderr
    newer, mark = started(write, "newer")
    assert "superseded by run" in older.communicate()[0] and older.returncode == 130
    assert farm("stop").returncode == 0
    newer.communicate()
    assert (newer.returncode, result_in("newer")["status"]) == (130, "cancelled")
    wait_for(lambda: not marked(mark), 20)


def test_watch_shows_the_commands_output_and_keeps_its_words_whole(fake):
    done = farm("watch", "--", "python", "fake.py", "nan=5", "steps=600", "pace=0.1", "x=$(touch hit) ${{ job.dir }}")
    assert done.returncode == 1 and "step=1 loss" in done.stdout and "loss is NaN at step 5" in done.stdout
    assert not os.path.exists("hit")
    assert "Found wrong:\n  - whether the loss" in done.stdout.partition("Found right, up to step")[2]


def test_a_terminal_gets_a_live_table(write, fake):
    write("s.yaml", "jobs: [{name: '[bold]j', stages: [{kind: train, run: python fake.py pace=0.1, steps: 30}]}]")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [FARM, "run", "s.yaml"], stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as driver:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    assert driver.returncode == 0
    assert all(word in shown.decode() for word in ("node", "verdict", "[bold]j", "/30", "█", "running"))


def test_under_github_actions(write, fake, tmp_path):
    write("s.yaml", "jobs: [{name: 'a|b', stages: [{kind: command, run: 'echo ::warning::x; exit 1'}]}]")
    lines = farm(
        "run", "s.yaml", env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    ).stdout.splitlines()
    assert lines[0].startswith("::stop-commands::") and lines[-2] == f"::{lines[0].rpartition(':')[2]}::"
    assert lines[-1] == "::error title=a|b / command%3A exit::the command exited with status 1"
    assert "| a&#124;b | command | **crashed** |" in (tmp_path / "summary").read_text()


def test_from_init_to_a_caught_regression_in_the_report(tmp_path):
    assert farm("init", "--", "python", "-c", "print(1)").returncode == 2 and not (tmp_path / "farm.yaml").exists()
    done = farm("init", "--seed", "3", "--", "python", f"{os.environ['PROGRAMS']}/lit.py")
    assert done.returncode == 0 and "took train_loss as the loss" in done.stdout, done.stdout
    assert "Could not be seen:" in done.stdout and "seed: 3" in (tmp_path / "farm.yaml").read_text()
    assert "steps: 40" in (tmp_path / "farm.yaml").read_text() and "exists already" in farm("init", "--", "x").stderr
    assert farm("run", "farm.yaml", env={"RATE": "0"}).returncode == 1
    with open(farm("report").stdout.strip()) as page:
        assert "expected it to fall by more than its noise" in page.read()


def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path):
    suite = "jobs: [{name: zoë, processes: 1, stages: [{kind: command, run: 'true'}]}]"
    (tmp_path / "suite.yaml").write_text(suite, encoding="utf-8")
    done = farm("run", "suite.yaml", "--dry-run", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert done.returncode == 0 and "zo\\xeb" in done.stdout and "; 1 process)" in done.stdout
