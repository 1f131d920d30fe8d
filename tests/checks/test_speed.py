from dataclasses import replace

from farm.events import Tick
from farm.model.context import Baseline
from tests.helpers.judging import falling, findings, judge, said, steps

ALONE, CROWDED = Tick(cores=2, used=1), Tick(cores=2, used=0.5, waiting=0.5, others=1.5)


def timed(seconds, load=ALONE):
    events, now = [], 0.0
    for event, each in zip(steps(loss=falling(len(seconds))), seconds, strict=True):
        events += [replace(load, time=float(second)) for second in range(int(now) + 1, int(now + each) + 1)]
        now += each
        events.append(replace(event, time=now))
    return events


def against(history, seconds, load=ALONE):
    return judge(timed(seconds, load), baseline=Baseline(recent=[judge(timed([each] * 200)).trace for each in history]))


def test_twice_as_slow_is_stopped_early():
    verdict = against([0.1, 0.105, 0.098], [0.2] * 200)
    assert "2.00 times the usual" in said(verdict, "speed") and verdict.findings[0].step < 40


def test_warm_up_evaluation_and_saves_do_not_count():
    assert against([0.1] * 3, [30, 5, 1] + ([0.1] * 9 + [4]) * 19 + [0.1] * 7).status == "passed"


def test_a_busy_node_passes_and_does_not_hide_a_real_slowdown():
    assert against([0.1] * 3, [0.22] * 200, CROWDED).status == "passed"
    assert findings(against([0.1] * 3, [0.44] * 200, CROWDED), "speed")


def test_a_stage_that_is_starved_of_cores_gets_a_warning_unless_its_trusted_runs_were_too():
    starved = Tick(cores=2, used=0.55, waiting=1.45, others=1.45)
    verdict = against([0.02] * 3, [0.8] * 200, starved)
    assert (verdict.status, [each.code for each in verdict.warnings]) == ("passed", ["busy-node"])
    assert "speed" not in verdict.trace.facts
    past = Baseline(recent=[judge(timed([0.1] * 200, starved)).trace] * 3)
    assert findings(judge(timed([0.3] * 200, starved), baseline=past), "speed")


def test_noisy_history_widens_the_bound():
    assert against([0.07, 0.1, 0.14], [0.17] * 200).status == "passed"


def test_steps_that_a_pause_touched_are_not_timed():
    # The job's own clock goes on through a pause, so its step times include it.
    def logged(seconds, paused):
        values = steps(loss=falling(30), step_time=[seconds] * 30)
        return [each for event in values for each in (Tick(time=0.0, paused=paused), event)]

    past = Baseline(recent=[judge(logged(0.1, 0)).trace] * 3)
    assert findings(judge(logged(5.1, 0), baseline=past), "speed")
    verdict = judge(logged(5.1, 5), {"speed": True}, baseline=past)
    assert verdict.status == "passed" and "speed" not in verdict.trace.facts
    assert findings(judge([Tick(time=0.0, paused=60), *logged(0.2, 0)], baseline=past), "speed")


def test_steps_that_a_busy_node_did_not_slow_are_no_faster_baseline_for_a_quiet_night():
    past = Baseline(recent=[judge(timed([0.1] * 200, CROWDED)).trace] * 3)
    assert judge(timed([0.1] * 200), baseline=past).status == "passed"
    assert findings(judge(timed([0.17] * 200), baseline=past), "speed")
