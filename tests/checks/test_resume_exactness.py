"""A resume that restores everything but its batches and random state is judged by its noise."""

from dataclasses import replace

import pytest

from farm.model.context import Baseline
from tests.helpers.judging import findings, said
from tests.helpers.resuming import Script

SCRIPT = Script()


def codes(results):
    return [each.code for each in results if each.check == "resume"]


@pytest.mark.parametrize("seed", range(1, 11))
def test_other_batches_give_a_warning_that_names_them(seed):
    verdict = SCRIPT.resume(20, seed=seed, eval_factor=1.02)
    assert (verdict.status, codes(verdict.warnings)) == ("passed", ["not-exact"])
    assert "not restored: the data order (the first batch differs) and the RNG (torch)" in verdict.warnings[0].message


@pytest.mark.parametrize("worse", [{"loss_factor": 1.2}, {"eval_factor": 2}])
def test_a_curve_that_is_worse_than_its_noise_fails(worse):
    assert codes(SCRIPT.resume(20, seed=1, **worse).findings) == ["worse-than-original"]


def test_a_difference_that_nothing_random_explains_fails():
    assert codes(SCRIPT.resume(20, loss_factor=1.005).findings) == ["differs-from-original"]


def test_a_generator_that_training_never_uses_explains_nothing():
    class Unseeded(Script):
        def fingerprint(self, update, **changes):
            return super().fingerprint(update, **{"rng": {"numpy": 5}} | changes)

    verdict = Unseeded().resume(20, state={"rng": {"numpy": 6}}, loss_factor=1.005)
    assert codes(verdict.findings) == ["differs-from-original"]


def test_a_random_state_that_changes_no_value_is_exact():
    assert SCRIPT.resume(20, state={"rng": {"torch": 1}}).warnings == []


@pytest.mark.parametrize("state", [{}, {"rng": {"torch": 1}}])
def test_a_lost_moving_average_fails(state):
    assert "moving average" in said(SCRIPT.resume(20, state=state, eval_factor=0.98), "resume")


def test_a_rate_that_follows_a_metric_may_differ_with_the_batches():
    later = {"seed": 1, "lr": lambda update: 0.01 if update < 35 else 0.005}
    assert Script(adaptive_lr=True).resume(20, **later).status == "passed"
    assert "scheduler" in said(SCRIPT.resume(20, **later), "resume")


def test_the_setting_decides_either_way():
    assert codes(SCRIPT.resume(20, seed=1, checks={"resume": {"exact": True}}).findings) == ["not-exact"]
    logs, loose = Script(probe=False), {"resume": {"exact": False}}
    assert "exact: false" in said(logs.resume(20, seed=1), "resume")
    assert logs.resume(20, seed=1, checks=loose).status == "passed"
    assert codes(logs.resume(20, seed=1, loss_factor=1.2, checks=loose).findings) == ["worse-than-original"]


def after(script, *past, accepted=None):
    baseline = Baseline(recent=list(past), accepted=accepted)
    return findings(script.resume(20, seed=1, stage={"baseline": baseline}), "resume")


def test_a_resume_that_used_to_be_exact_must_stay_so():
    exact, inexact = SCRIPT.resume(20).trace, SCRIPT.resume(20, seed=2).trace
    assert "the last trusted run resumed exactly" in after(SCRIPT, inexact, exact)[0].message
    assert not after(SCRIPT, inexact)


def test_a_history_without_the_fact_shows_it_by_the_steps_that_were_compared():
    old = replace(SCRIPT.resume(20).trace, facts={}, run="old")
    assert after(SCRIPT, old) and not after(SCRIPT, old, accepted=old)
    uncompared = Script(printed=lambda update: None if update % 10 else update, numbered=False)
    assert not after(uncompared, replace(uncompared.resume(20).trace, facts={}))


def test_an_evaluation_without_a_step_is_compared_at_the_step_before_it():
    class Unnumbered(Script):
        def step(self, update, count):
            events = super().step(update, count)
            return [replace(each, step=None) if "val_loss" in each.values else each for each in events]

    script = Unnumbered(printed=lambda update: update - 1)
    assert script.resume(19).status == "passed"
    assert "moving average" in said(script.resume(19, eval_factor=0.98), "resume")
