"""The trial of `farm init` runs until there is enough to judge, whatever its steps count."""

import random

import pytest

from farm.judging.judge import Judge
from farm.model.context import Context, Ending, StageInfo
from tests.helpers.judging import falling, steps


def trial(events, open_ended=True):
    judge = Judge(Context(stage=StageInfo(exit_after=50, open_ended=open_ended)))
    for event in events:
        judge.feed([event])
        if judge.reached_bound:
            break
    return judge.finish(Ending())


@pytest.mark.parametrize(("every", "length"), [(1, 50), (10, 100), (4096, 51200)])
def test_it_waits_for_enough_losses(every, length):
    verdict = trial(steps(every, every, loss=falling(100)))
    assert (verdict.status, verdict.bounded, verdict.exit_after) == ("passed", True, length)


def test_it_waits_for_a_slow_fall_but_not_for_ever():
    chance = random.Random(0)
    noise = [chance.gauss(3, 0.1) for _ in range(2000)]
    assert trial(steps(loss=[each - step / 700 for step, each in enumerate(noise)])).status == "passed"
    flat = trial(steps(loss=noise))
    assert (flat.status, flat.exit_after) == ("regressed", 400)


def test_it_waits_until_an_agent_has_trained():
    before = steps(20, 20, episodic_return=[20, 24] * 50)
    after = steps(2020, 20, episodic_return=range(25, 500))
    updates = steps(lr=[0.1] * len(after), source="probe")
    events = before + [event for pair in zip(after, updates, strict=True) for event in pair]
    assert trial(events).exit_after == 6400


def test_a_given_length_is_kept():
    assert trial(steps(10, 10, loss=falling(100)), open_ended=False).last_step == 50


def test_a_script_that_stops_itself_at_the_first_bound_was_cut_short():
    verdict = trial(steps(10, 10, loss=falling(5)))
    assert (verdict.bounded, verdict.exit_after) == (True, 50)
    assert not trial(steps(10, 10, loss=falling(6))).bounded
