import pytest

from farm.api import InputError, check, run
from farm.util.advice import reword
from tests.helpers.commands import farm
from tests.helpers.judging import judge, steps


@pytest.mark.parametrize(
    ("suite", "flags", "python"),
    [
        ("`series: {loss: NAME}`", "`--series loss=NAME`", '`series={"loss": "NAME"}`'),
        ("a `patterns` regex", "a `--pattern` regex", "a `patterns` regex"),
        ("write `steps: 19`", "write `--steps 19`", "write `steps=19`"),
        ("`profile: rl`", "`--profile rl`", '`profile="rl"`'),
        ("`finite: {a: true}`", "`--checks '{finite: {a: true}}'`", '`checks="{finite: {a: true}}"`'),
        ("the stage's `outputs` key", "a suite's `outputs` key", "a suite's `outputs` key"),
        ("--assert: wrong", "--assert: wrong", "`asserts`: wrong"),
        *[(same, same, same) for same in ("by `finite`", "`steps < 3` failed", "cannot read a--steps.log")],
    ],
)
def test_advice_fits_the_caller(suite, flags, python):
    reworded = [reword(suite, caller, ["finite"]) for caller in ("suite", "watch", "check", "python")]
    assert reworded == [suite, flags, flags, python]


def test_each_way_of_calling_gets_its_own_advice(write):
    log = write("a.log", "step=1 cost=2\nstep=2 cost=1\n")
    assert "`--series loss=NAME`" in farm("check", log).stdout
    assert '`series={"loss": "NAME"}`' in check(log).jobs[0].stages[0].findings[0].message
    assert "`--series loss=NAME`" in judge(steps(cost=[2, 1]), caller="watch").findings[0].message
    assert "`series: {loss: NAME}`" in judge(steps(cost=[2, 1])).findings[0].message
    empty = farm("check", write("empty.log", "hello\n"))
    assert empty.returncode == 2 and "`--pattern`" in empty.stderr
    with pytest.raises(InputError, match=r"^`repeat` must be"):
        run("farm.yaml", repeat=0)
