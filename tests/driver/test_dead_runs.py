import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text

import farm.api
from farm.api.run_lookup import FoundRun
from farm.driver.options import Options
from farm.driver.runs import open_run
from farm.history import run_rows
from farm.history.database import history_url
from farm.history.store import History
from farm.model.result import JobResult, RunResult, StageResult
from farm.reports.status_history import read_status_history
from farm.suite.loader import load_plan
from farm.util.errors import InputError
from tests.helpers.commands import farm as command
from tests.helpers.commands import result_in, wait_for
from tests.history.test_store import levels, postgres, where  # noqa: F401
from tests.history.writer import KEY, store

SUITE = "{name: s, jobs: [{name: done, stages: [{kind: train, run: x}]}, {name: cut, stages: [{kind: train, run: x}]}]}"
# It stores one verdict that result.json never gets, as a driver does that dies between the two.
DRIVER = """
import sys
from pathlib import Path
from farm.driver.options import Options
from farm.driver.runs import open_run
from farm.history.records import StageKey
from farm.history.store import History
from farm.model.context import Trace
from farm.model.curve import Curve
from farm.model.result import StageResult
from farm.suite.loader import load_plan
from farm.util import cleanup

if sys.argv[2] == "no-janitor":
    cleanup._JANITOR._send = lambda: None
plan, history = load_plan(Path("s.yaml")), History(sys.argv[1])
with open_run(plan, Options(out=Path("out")), history) as run:
    key = StageKey.of("s", plan.jobs[0], plan.jobs[0].stages[0], "CPU")
    trace = Trace(curves={"loss": Curve([1], [2.0])}, leads={"loss": "loss"})
    history.record(run.result.run, key, StageResult(name="train", status="passed"), trace, {}, 1.0)
    print(run.result.run, flush=True)
    sys.stdin.read()
"""
ENDED = [("done", "passed", ""), ("cut", "error", "its driver died")]


@contextmanager
def driver(history, janitor):
    """The driver gets SIGKILL at the end of the block."""
    Path("s.yaml").write_text(SUITE)
    words = [sys.executable, "-c", DRIVER, history, janitor]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def run_status(history, run):
    with create_engine(history_url(history)).connect() as connection:
        return connection.scalar(text("SELECT status FROM farm_runs WHERE id = :run"), {"run": run})


def rows(history):
    return [(row.job, row.status, row.reason) for row in farm.api.history("s", history=history)]


def in_folder():
    return [(job["name"], job["status"], job["stages"][0]["reason"]) for job in result_in("out")["jobs"]]


def test_a_live_run_is_left_alone_and_a_killed_one_ends_everywhere_by_itself(where, monkeypatch):  # noqa: F811
    monkeypatch.setenv("FARM_HISTORY", where)
    with driver(where, "janitor") as run:
        shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
        FoundRun("copy").result(running=False)
        assert rows(where) == ENDED[:1]
        # Another machine shares the history, and nothing else.
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("FARM_HOME", "elsewhere")
            with open_run(load_plan(Path("s.yaml")), Options(record=False), History(where)):
                store(History(where), 1, key=replace(KEY, suite="other"))
        assert run_status(where, run) == result_in("out")["status"] == "running"
    wait_for(lambda: result_in("out")["status"] == "error")
    assert run_status(where, run) == "error" and in_folder() == rows(where) == ENDED
    assert all("its driver died" in Path("out", name).read_text() for name in ("report.html", "junit.xml", "farm.log"))


@pytest.mark.parametrize("reader", ["status", "history", "next run"])
def test_if_the_janitor_died_too_the_next_command_ends_the_run(tmp_path, monkeypatch, reader):
    monkeypatch.setenv("FARM_HISTORY", history := str(tmp_path / "history.db"))
    with driver(history, "no-janitor") as run:
        pass
    assert run_status(history, run) == "running"
    if reader == "next run":
        with open_run(load_plan(Path("s.yaml")), Options(out=Path("out"), record=False), History(history)):
            pass
    else:
        printed = json.loads(command(reader, "--json").stdout)
        assert in_folder() == ENDED and "its driver died" in json.dumps(printed)
    assert run_status(history, run) == "error" and rows(history) == ENDED


def test_a_run_on_a_lost_machine_ends_after_a_day_of_silence(where, monkeypatch):  # noqa: F811
    history, (silent, long) = History(where), (RunResult(suite="s", started=1) for _ in range(2))
    with monkeypatch.context() as yesterday:
        then = run_rows.time.time() - run_rows.SILENT_SECONDS - 1
        yesterday.setattr(run_rows.time, "time", lambda: then)
        history.start_run(silent)
        history.start_run(long)
    history.keep_alive(long.run)
    store(history, 1)
    assert (run_status(where, silent.run), run_status(where, long.run)) == ("error", "running")


def test_an_error_is_stored_once_and_is_neither_trusted_nor_a_failure(where):  # noqa: F811
    history = History(where)

    def store_error():
        stage = StageResult(name=KEY.stage, status="error", reason="the disk is full")
        result = RunResult(suite=KEY.suite, status="error", jobs=[JobResult(name=KEY.job, stages=[stage])])
        for step in (history.start_run, history.finish_run, history.finish_run):
            step(result)
        return result.run

    def failing_since():
        return read_status_history(history, KEY.suite).failing_since(KEY.job)

    store(history, 1)
    error = store_error()
    assert [(each.status, each.trusted, each.reason) for each in history.stages_of(error)] == [
        ("error", False, "the disk is full")
    ]
    with pytest.raises(InputError, match="were not judged"):
        history.accept(error)
    assert levels(history.look_up_baseline(KEY).baseline.recent) == [1] and failing_since() is None
    regressed = store(history, 2, "regressed")
    store_error()
    assert failing_since() == regressed
