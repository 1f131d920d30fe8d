import json
import subprocess
import sys

import pytest

from tests.helpers.commands import farm
from tests.helpers.judging import falling


def log(write, name, factor=1.0, first=1):
    return write(
        name,
        "".join(f"step={step} loss={loss * factor:.5f}\n" for step, loss in enumerate(falling(), 1) if step >= first),
    )


def test_each_file_is_judged_on_its_own_and_the_json_is_strict(write):
    done = farm("check", log(write, "good.log"), write("bad.log", "step=1 loss=3\nstep=2 loss=nan\n"), "--json")
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, result["format"], [job["status"] for job in result["jobs"]]) == (
        1,
        1,
        ["passed", "regressed"],
    )
    finding = result["jobs"][1]["stages"][0]["findings"][0]
    assert (finding["check"], finding["step"], finding["log"][-1]) == ("finite", 2, "step=2 loss=nan")


def test_standard_input_asserts_and_inline_checks(write):
    text = log(write, "a.log").read_text()
    done = farm("check", "-", "--assert", "loss < 2", "--checks", "{progress: {values: 40}}", input=text)
    assert done.returncode == 0 and "took loss as the loss" in done.stdout
    assert farm("check", "-", "--checks", "{assert: loss < 1}", "--assert", "loss < 2", input=text).returncode == 1


def test_baselines_and_resumes_of_files(write):
    past = [word for n in range(3) for word in ("--baseline", log(write, f"{n}.log"))]
    assert [farm("check", log(write, "new.log", factor), *past).returncode for factor in (1.0004, 1.005)] == [0, 1]
    assert [
        farm("check", log(write, "new.log", factor, 21), "--resume-of", "0.log").returncode for factor in (1, 1.01)
    ] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["check", "absent.log"], "cannot read absent.log"),
        (["check", "a.log", "--assert", "loss"], "not of the form"),
        (["check", "a.log", "--checks", "{finit: true}"], "did you mean 'finite'"),
        (["check", "a.log", "--baseline", "empty"], "no metrics"),
        (["run", "absent.yaml"], "cannot read absent.yaml"),
        (["run", "s.yaml", "-k", "other"], "no job's name contains"),
        (["run", "s.yaml", "--address", "nonsense"], "--address takes"),
        (["run", "s.yaml", "--out", "a.log"], "cannot use"),
        (["run", "s.yaml", "--out", "mine"], "that no run wrote"),
        (["status"], "no run yet"),
        (["accept", "x"], "no history"),
    ],
)
def test_a_wrong_call_exits_2_and_names_the_cause(write, arguments, expected):
    log(write, "a.log"), write("empty", ""), write("mine/stages/x", "")
    write("s.yaml", "jobs: [{name: j, stages: [{kind: command, run: x}]}]")
    done = farm(*arguments)
    assert done.returncode == 2 and expected in done.stderr


_HEAVY = {"ray", "torch", "numpy", "sqlalchemy"}
_SWEEPS = {"farm.driver", "farm.runner", "farm.remote", "farm.history", "ruamel.yaml", "rich", "asyncio", "psutil"}


@pytest.mark.parametrize(
    ("arguments", "expected", "unneeded"),
    [
        (["--help"], "Judge saved logs", _HEAVY | _SWEEPS | {"farm.api", "farm.model", "farm.checks", "pydantic"}),
        (["check", "a.log"], "passed", _HEAVY | _SWEEPS),
        (["run", "s.yaml", "--dry-run"], "needs 2 GPUs, 1 CPU", _HEAVY),
    ],
)
def test_a_command_imports_only_what_it_needs(write, arguments, expected, unneeded):
    write("s.yaml", "jobs: [{name: j, resources: {gpus: 2}, stages: [{kind: train, run: x}]}]")
    log(write, "a.log")
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import farm.__main__"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert expected in done.stdout and "farm.cli.app" in imported
    assert not unneeded & imported


def test_outside_the_farm_reporting_does_nothing():
    script = "import farm; farm.report(1, loss=object()); assert not farm.should_stop()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_shell_completion():
    assert "history" in farm(env={"_FARM_COMPLETE": "complete_bash", "COMP_WORDS": "farm hi", "COMP_CWORD": "1"}).stdout


def test_too_few_baselines_are_said_to_be_so(write):
    log = write("a.log", "".join(f"step={step} loss={9 / (step + 9)}\n" for step in range(1, 21)))
    lenient, strict = (farm("check", log, "--baseline", log, *flags) for flags in ((), ["--require-baseline"]))
    assert (lenient.returncode, strict.returncode) == (0, 3) and "no comparison was made" in lenient.stdout
