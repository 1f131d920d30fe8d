from math import nan

import pytest

from farm.checks.asserts import parse_bound
from tests.helpers.judging import findings, judge, report, said, steps

SERIES = {"eval/all/avg_score": [1, 5, 3, 2, 4], "time (ms)": [1] * 5}


def verdict_of(*expressions, ending="finished", series=SERIES):
    return judge(steps(**series), {"assert": list(expressions)}, kind="command", ending=ending)


@pytest.mark.parametrize(
    ("left", "value"),
    [("X", 4), ("min(X)", 1), ("max(X[3:])", 4), ("mean(X[:2])", 3), ("median(X)", 3), ("first(X[2:4])", 5), ("last(X, 1..3)", 3), ("'time (ms)'", 1), ("time (ms)", 1)],
)  # fmt: skip
def test_each_function_and_comparison(left, value):
    left = left.replace("X", "eval/all/avg_score")
    holds = [
        f"{left} {each}" for each in (f"== {value}", f">= {value}", f"<= {value}", f"> {value - 1}", "< 9", "!= 9")
    ]
    fails = [f"{left} {each} {value}" for each in ("!=", ">", "<")]
    assert verdict_of(*holds).status == "passed"
    assert len(verdict_of(*fails).findings) == 3


def test_a_lost_bound_stops_the_job_live_and_one_that_may_recover_does_not():
    assert verdict_of("max(eval/all/avg_score) < 5", ending="cancelled").findings[0].step == 2
    assert not verdict_of("eval/all/avg_score > 9", "max(eval/all/avg_score) > 9", ending="cancelled").findings


def test_all_are_reported_after_a_timeout():
    verdict = verdict_of("eval/all/avg_score > 9", "time (ms) > 9", ending="timeout")
    assert (verdict.status, len(findings(verdict, "assert"))) == ("crashed", 2)


def test_a_missing_metric_names_the_near_misses():
    assert "did you mean 'eval/all/avg_score'" in said(verdict_of("eval/avg_score > 0"), "assert")


@pytest.mark.parametrize("text", ["x != 1", "min(x) < 9", "mean(x) != 1", "median(x) < 9"])
def test_nan_satisfies_nothing(text):
    assert verdict_of(text, series={"x": [2, 2, nan]}).findings


@pytest.mark.parametrize(
    "text", ["x", "x = 1", "1 < x < 2", "x < nan", "x < y", "exec(x) < 1", "x[5:1] < 1", "x < __import__('os')"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="x"):
        parse_bound(text)


def test_a_range_that_the_stage_did_not_finish_says_so():
    notes = [report(verdict_of(f"max(x[1:{last}]) < 9", series={"x": [2, 2, 2]}), "assert").note for last in (3, 5)]
    assert ["but the stage ended at step 3" in note for note in notes] == [False, True]
