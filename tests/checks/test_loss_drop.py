import random

import pytest

from tests.helpers.judging import falling, findings, judge, report, said, steps


def flat(count, seed):
    chance = random.Random(seed)
    return [3 + chance.gauss(0, 0.05) for _ in range(count)]


@pytest.mark.parametrize("count", [20, 100, 2000])
def test_flat_runs_fail_and_noisy_falling_ones_pass(count):
    assert sum(judge(steps(loss=flat(count, seed))).status == "regressed" for seed in range(60)) >= 57
    assert all(judge(steps(loss=falling(count, 0.3, seed))).status == "passed" for seed in range(60))


@pytest.mark.parametrize("values", [[2.0] * 3, [2.0] * 50, [0.0] * 50, falling()[::-1]])
def test_constant_and_rising_runs_fail(values):
    assert findings(judge(steps(loss=values)), "loss_drop")


def test_a_loss_that_does_all_its_falling_at_once_passes():
    assert judge(steps(loss=[9, 5, *flat(3000, 1)])).status == "passed"


def test_a_negative_loss_may_fall():
    assert judge(steps(loss=[value - 10 for value in falling(noise=0.05)])).status == "passed"


@pytest.mark.parametrize("growth", [1.05, 2])
def test_divergence_is_stopped_when_it_is_clear(growth):
    values = falling(50, 0.02) + [growth**step for step in range(1, 500)]
    finding = findings(judge(steps(loss=values)), "loss_drop")[0]
    assert "diverged" in finding.message and finding.step < 110


@pytest.mark.parametrize("spike", [[50], [9, 20, 12, 8, 6, 5, 4, 3.5, 3, 2.8, 2.6, 2.2]])
@pytest.mark.parametrize("at", [1, 40, 85])
def test_one_spike_that_recovers_passes(spike, at):
    values = falling(100, 0.02)
    values[at : at + len(spike)] = spike
    assert judge(steps(loss=values)).status == "passed"


def test_the_metric_can_be_named():
    events = steps(loss=falling(), mse_loss=[1] * 40)
    assert judge(events).status == "passed"
    assert said(judge(events, {"loss_drop": {"metric": "mse_loss"}}), "loss_drop").startswith(
        "mse_loss went from 1 to 1"
    )


def test_too_few_values_are_not_called_a_pass():
    assert report(judge(steps(loss=[3, 2])), "loss_drop").status == "not run"


def test_an_rl_loss_need_not_fall():
    assert judge(steps(loss=falling()[::-1], grad_norm=[0] * 40), profile="rl").status == "passed"


def test_a_collapse_to_exactly_zero_fails_and_converging_to_it_does_not():
    assert findings(judge(steps(loss=[3, 2.9, 2.8, *[0] * 9])), "loss_drop")[0].step == 6
    assert judge(steps(loss=[round(3 * 0.6**step, 3) for step in range(40)])).status == "passed"


def test_a_short_run_that_blows_up_fails():
    assert findings(judge(steps(loss=[2.3, 50, 9000])), "loss_drop")


SPARSE = [1.5, 1.1, 1.4, 0.9, 1.3, 1.0]


def test_a_sparse_log_passes_if_the_loss_of_each_update_falls():
    assert findings(judge(steps(20, 20, loss=SPARSE)), "loss_drop")
    verdict = judge([*steps(20, 20, loss=SPARSE), *steps(source="probe", loss=falling(120, 0.2))])
    assert verdict.status == "passed" and "too rarely" in report(verdict, "loss_drop").note


@pytest.mark.parametrize(
    "printed, measured, checks",
    [
        (SPARSE, flat(120, 1), {}),
        (SPARSE[::-1], falling(120), {}),
        ([2.0] * 6, falling(120), {}),
        (SPARSE, falling(6), {}),
        (SPARSE, falling(120), {"loss_drop": {"metric": "loss"}}),
    ],
)
def test_the_probe_excuses_no_other_loss_that_fails_to_fall(printed, measured, checks):
    assert findings(judge([*steps(20, 20, loss=printed), *steps(source="probe", loss=measured)], checks), "loss_drop")
