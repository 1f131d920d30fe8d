from dataclasses import replace

from farm.events import Tick
from tests.helpers.judging import falling, findings, judge, report, said, steps


def test_exit_0_short_of_the_last_step_fails():
    assert "ended at step 40; expected it to reach step 41" in said(judge(steps(loss=falling()), steps=41), "progress")
    assert judge(steps(loss=falling()), steps=40).status == "passed"
    assert judge(steps(loss=falling()), steps=900, exit_after=40).status == "passed"


def test_a_stall_fails_and_a_slow_start_does_not():
    events = [Tick(time=100), replace(steps(loss=[3])[0], time=101), Tick(time=105)]
    assert not findings(judge(events, stall=5), "progress")
    assert "no step for 6 s after step 1" in said(judge([*events, Tick(time=107)], stall=5), "progress")
    assert "no first step" in said(judge(events, startup=60), "progress")


def test_a_step_from_a_node_whose_clock_is_behind_is_no_stall():
    events = [Tick(time=100), replace(steps(loss=[3])[0], time=40), Tick(time=101)]
    assert not findings(judge(events, stall=5), "progress")
    assert findings(judge([*events, Tick(time=106)], stall=5), "progress")


def test_the_number_of_values():
    events, checks = steps(loss=falling()), {"progress": {"values": 40}}
    assert judge([event for event in events for _ in range(4)], checks).status == "passed"
    assert "loss has 39 values; expected 40" in said(judge(events[1:], checks), "progress")


def test_a_loss_that_vanishes_fails():
    events = steps(loss=falling(20), grad_norm=[1] * 20) + steps(start=21, grad_norm=[1] * 20)
    assert "vanishes after step 20" in said(judge(events), "progress")


def test_no_loss_fails_unless_the_profile_is_rl():
    assert "gave no loss; it gave entropy" in said(judge(steps(entropy=[1, 2])), "progress")
    assert judge(steps(entropy=[1, 2]), profile="rl").status == "passed"


def test_a_check_that_saw_nothing_fails_only_if_it_was_asked_for():
    assert report(judge(steps(loss=falling())), "grad_norm").status == "not run"
    assert "never gave a gradient norm; it gave loss" in said(
        judge(steps(loss=falling()), {"grad_norm": True}), "grad_norm"
    )
