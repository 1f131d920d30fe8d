import json
from dataclasses import replace

import pytest

from farm.driver.baselines import BaselineProvider
from farm.events import Metrics
from farm.history.store import History
from farm.judging.judge import Judge
from farm.model.context import Context, Ending
from farm.model.result import RunResult, StageResult
from tests.checks.test_speed import timed
from tests.helpers.judging import falling, steps
from tests.history.writer import KEY


class Nightly:
    """Judges each night against the store, and stores it, as a sweep does."""

    def __init__(self, checks=None):
        self.history, self.checks, self.count = History(), checks or {}, 0

    def night(self, events, strict=False):
        judge = Judge(Context(baseline=self.history.look_up_baseline(KEY).baseline, checks=self.checks, strict=strict))
        judge.feed(events)
        verdict, stage = judge.finish(Ending()), StageResult(name="train")
        stage.apply_verdict(verdict)
        run = RunResult(suite=KEY.suite, run=f"run-{self.count:03}", commit=f"c{self.count}")
        self.history.start_run(run)
        self.history.record(run.run, KEY, stage, verdict.trace, {}, 1.0)
        self.count += 1
        return verdict


def losses(factor, count=40):
    return steps(loss=[value * factor for value in falling(count)])


def warned(verdict):
    return [(each.check, each.series) for each in verdict.warnings if each.code == "drift"]


def with_a_wide_band(checks=None):
    """The first runs differ early on, which makes the band too wide to see the loss creep."""
    nightly = Nightly(checks)

    def night(factor, count=40, **options):
        wobble = 1 + 0.03 * (-1) ** nightly.count
        values = [value * factor * (wobble if step < 0.75 * count else 1) for step, value in enumerate(falling(count))]
        return nightly.night(steps(loss=values), **options)

    return nightly, night


def test_a_loss_that_the_band_follows_gets_a_warning_until_it_is_accepted():
    nightly, night = with_a_wide_band({"baseline": {"sigmas": 8}})
    assert not any(night(1).warnings for _ in range(8))
    verdicts = [night(1 + 0.0005 * count) for count in range(1, 9)]
    assert [verdict.status for verdict in verdicts] == ["passed"] * 8
    assert not verdicts[3].warnings and warned(verdicts[-1]) == [("baseline", "loss")]
    assert "drifted up by 0.40% over 8 runs" in (message := verdicts[-1].warnings[0].message) and "c7..c8" in message
    assert not BaselineProvider(history=nightly.history, traces={}).look_up(KEY).baseline.trends
    assert night(1.004, strict=True).status == "regressed"
    nightly.history.accept("last")
    assert [(each.status, each.warnings) for each in (night(1.004) for _ in range(7))] == [("passed", [])] * 7


def test_a_creep_that_fails_is_told_with_the_commits_where_it_began():
    nightly = Nightly()
    verdicts = (nightly.night(losses(1 + 0.0005 * max(night - 9, 0))) for night in range(30))
    failed = next(each for each in verdicts if each.findings)
    assert "has crept" in failed.findings[0].message and "c9..c10" in failed.warnings[0].message


@pytest.mark.parametrize(
    ("settings", "rate"), [({}, -0.0005), ({"drift": False}, 0.0005), ({"tolerance": 0.02}, 0.0005)]
)
def test_a_loss_that_improves_or_is_allowed_to_move_gets_none(settings, rate):
    _, night = with_a_wide_band({"baseline": {"sigmas": 8, **settings}})
    assert not any(night(1 + rate * count).warnings for count in range(12))


def test_logging_less_often_is_no_drift():
    nightly = Nightly()
    verdicts = [nightly.night(losses(1, 80)[:: 1 if night < 6 else 4]) for night in range(12)]
    assert [(each.status, each.warnings) for each in verdicts] == [("passed", [])] * 12


@pytest.mark.parametrize(("rate", "checks"), [(0.04, ["memory", "speed"]), (0.01, [])])
def test_time_and_memory_that_creep_past_what_one_night_may_add(rate, checks):
    nightly = Nightly()
    for night in range(14):
        memory = Metrics(step=1, source="probe", values={"host_memory": 1e9 * (1 + rate * night)})
        events = timed([0.1 * (1 + rate * night)] * 30)
        verdict = nightly.night([replace(memory, time=0.0), *events])
    assert verdict.status == "passed" and sorted(check for check, _ in warned(verdict)) == checks


def test_a_sweep_puts_the_warning_in_result_json_and_the_report(run_suite):
    suite = "jobs: [{name: j, stages: [{kind: train, run: python fake.py, checks: {baseline: {rule: envelope, allowance: 0.004}}}]}]"
    run_suite(suite)
    history = History()
    ((first,),) = history.summaries("suite")
    with history._database.transaction(write=False) as connection:
        key = type(KEY)(**json.loads(connection.exec_driver_sql("SELECT identity FROM farm_stages").scalar()))
    for night, factor in enumerate([0.99] * 8 + [0.99 + 0.001 * count for count in range(1, 10)]):
        trace = history.trace(first)
        trace.curves["loss"].values[:] = [value * factor for value in trace.curves["loss"].values]
        history.start_run(run := RunResult(suite="suite", commit=f"c{night}"))
        history.record(run.run, key, StageResult(name="train", status="passed"), trace, {}, 1.0)
    ran = run_suite(suite)
    (warning,) = json.loads((ran.folder / "result.json").read_text())["jobs"][0]["stages"][0]["warnings"]
    assert (ran["j"].status, warning["code"], warning["series"]) == ("passed", "drift", "loss")
    assert "commits c7.." in warning["message"] and "commits c7.." in (ran.folder / "report.html").read_text()
    assert next(iter(history.summaries("suite")))[-1].warning == warning["message"]
