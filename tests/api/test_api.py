import json
import logging
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from farm.api import InputError, check, history, run
from tests.helpers.commands import marked, result_in, wait_for

TUTORIAL = Path(__file__).parents[2] / "examples/tutorial"
SUITE = """
    name: nightly
    defaults: {checks: {speed: false}}
    jobs:
      - name: gpt
        matrix: {size: [s, m]}
        stages:
          - {kind: train, run: "python fake.py shift=${BAD:-1}; echo step=20 eval_loss=1.5"}
          - {kind: command, run: "true"}
"""
HOST_PROGRAM = """
    import asyncio, logging, os, signal, sys, time
    from farm.api import run

    def refuse(*arguments):
        raise AssertionError("the library changed the process")

    async def twice():
        return [run("suite.yaml", select="size=s").status for _ in range(2)]

    logging.basicConfig()
    received, environment = [], dict(os.environ)
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    signal.signal(signal.SIGINT, lambda *_: None)
    os.chdir = signal.signal = refuse
    assert asyncio.run(twice()) == ["passed", "passed"]
    assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    assert received
"""


def test_a_program_can_run_a_suite_twice_and_is_left_as_it_was(fake, write):
    write("suite.yaml", SUITE)
    # Ray's workers must not import these from the user's folder.
    write("pydantic_core.py", "1 / 0")
    done = subprocess.run([sys.executable, write("elsewhere/host.py", HOST_PROGRAM)], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert len(history("suite.yaml")) == 2


def test_ctrl_c_stops_the_jobs_writes_the_reports_and_reaches_the_caller(write, tmp_path):
    write("suite.yaml", "jobs: [{name: j, env: {MARK: api}, stages: [{kind: command, run: touch began; sleep 600}]}]")
    program = "import signal; signal.signal(2, signal.default_int_handler); from farm.api import run; run('suite.yaml', out='out')"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        wait_for((tmp_path / "began").exists)
        for _ in range(2):
            process.send_signal(2)
            time.sleep(0.1)
        assert process.communicate()[1].rstrip().endswith("KeyboardInterrupt")
    assert result_in("out")["status"] == "cancelled" and not marked("api")


def test_the_result_is_what_result_json_holds_and_the_history_has_a_row_a_run(cluster, fake, write, monkeypatch, capfd):
    suite = write("suite.yaml", SUITE)
    assert run(suite, repeat=3).status == "passed"
    monkeypatch.setenv("BAD", "1.1")
    result = run(str(suite), select=["size=m"], out="out")
    assert json.loads(json.dumps(asdict(result))) == result_in("out") and result.status == "regressed"
    rows = history(suite, job="gpt[size=m]")
    assert [(row.stage, row.status) for row in rows] == [("train", "passed")] * 3 + [("train", "regressed")]
    assert rows[-1].run == result.run and rows[-1].value > rows[0].value and rows[0].time < rows[-1].time
    assert [row.value for row in history("nightly", job="gpt", series="eval_loss")][:6] == [1.5] * 6
    assert [row.run for row in history(suite, last=1)] == [result.run]
    for arguments, says in (
        ({"job": "gtp[size=m]"}, "did you mean"),
        ({"series": "eval_los"}, "did you mean 'eval_loss'"),
    ):
        with pytest.raises(InputError, match=says):
            history(suite, **arguments)
    with pytest.raises(InputError, match="no suite 'nighty'"):
        history("nighty")
    assert capfd.readouterr() == ("", "")


def test_check_takes_paths_and_python_values(write):
    def log(name, factor):
        return write(name, "".join(f"step={step} cost={factor * 9 / (step + 2):.4f}\n" for step in range(1, 31)))

    trusted, named = [log(f"{number}.log", 1) for number in range(3)], {"series": {"loss": "cost"}}
    assert check(trusted[0], baseline=trusted, **named).status == "passed"
    (finding,) = check([log("worse.log", 1.1)], baseline=trusted, **named).jobs[0].stages[0].findings
    assert (finding.check, finding.code, finding.series) == ("baseline", "above-band", "cost")
    assert finding.expected[0] < finding.expected[1] < finding.observed
    assert check("worse.log", baseline=trusted, checks={"baseline": {"tolerance": 0.2}}, **named).status == "passed"
    assert check("0.log", checks={"loss_drop": False}, asserts="cost < 0.1", **named).status == "regressed"


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: run("absent.yaml"), "cannot read absent.yaml"),
        (lambda: run("absent.yaml", repeat=0), "at least 1"),
        (lambda: check([]), "no files"),
        (lambda: check("absent.log", steps=0), "at least 1"),
        (lambda: check("absent.log"), "cannot read absent.log"),
        (lambda: check("absent.log", checks={"finit": True}), "did you mean 'finite'"),
        (lambda: history("nightly"), "no history"),
    ],
)
def test_a_wrong_call_raises_an_input_error(call, says):
    with pytest.raises(InputError, match=says):
        call()


def test_an_exception_in_a_users_check_is_an_error_that_names_its_line(write):
    write("a.log", "step=1 loss=2\nstep=2 loss=1\n")
    write(
        "mine.py", "from farm.checks import Check\nclass Mine(Check):\n    def finish(self, ending):\n        1 / 0\n"
    )
    (stage,) = check("a.log", checks={"mine.py:Mine": True}).jobs[0].stages
    assert stage.status == "error" and "mine.py:4" in stage.findings[0].message
    assert "ZeroDivisionError" in stage.findings[0].message


def test_a_program_that_asks_for_the_log_gets_it(cluster, fake, write, caplog):
    with caplog.at_level(logging.INFO, logger="farm"):
        run(write("suite.yaml", SUITE), select=["size=s"])
    assert "gpt[size=s] / train: attempt 1 is placed on" in caplog.text
    assert logging.getLogger("farm").propagate and not logging.getLogger("farm").handlers


def test_the_pytest_example_passes_and_then_fails_on_the_tutorials_bug(tmp_path):
    shutil.copytree(TUTORIAL, tmp_path, dirs_exist_ok=True)

    def run_pytest():
        words = [sys.executable, "-m", "pytest", "-q", "test_training.py"]
        return subprocess.run(
            words, capture_output=True, text=True, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        )

    assert run_pytest().returncode == 0
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("model.parameters()", "model[2].parameters()"))
    assert "1 failed" in (output := run_pytest().stdout) and "no optimizer holds" in output
