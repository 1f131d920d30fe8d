from math import inf, nan

import pytest

from tests.helpers.judging import falling, findings, judge, said, steps


def norms(bad, value=inf):
    return [value if step in bad else 1.0 for step in range(1, 41)]


@pytest.mark.parametrize("name", ["loss", "aux_loss", "eval_loss", "grad_norm"])
def test_a_nan_fails_at_its_step(name):
    verdict = judge(steps(**{"loss": falling(), name: norms({7}, nan)}))
    assert said(verdict, "finite").startswith(f"{name} is NaN at step 7; expected a finite")


def test_a_nan_elsewhere_is_no_fault():
    assert judge(steps(loss=falling(), step_avg=[nan] * 40)).status == "passed"


@pytest.mark.parametrize("value", [inf, nan])
def test_steps_that_loss_scaling_skips_pass(value):
    assert (
        judge(steps(loss=falling(), grad_norm=norms({1, 2, 3, 4, 5, 20, 40}, value), loss_scale=[1024] * 40)).status
        == "passed"
    )


def test_an_overflow_now_and_then_passes_with_no_word_of_scaling():
    assert judge(steps(loss=falling(), grad_norm=norms({1, 2, 3, 4, 5, 20}))).status == "passed"


@pytest.mark.parametrize(("bad", "scale", "step"), [(range(10, 41), 1024, 30), (range(10, 41), 1, 13), ({40}, 1, 40)])
def test_skips_beyond_the_budget_fail(bad, scale, step):
    assert (
        findings(judge(steps(loss=falling(), grad_norm=norms(bad), loss_scale=[scale] * 40)), "finite")[0].step == step
    )


def test_too_many_scattered_skips_fail():
    assert "skipped steps of" in said(
        judge(steps(loss=falling(200), grad_norm=[inf, 1] * 100, loss_scale=[8] * 200)), "finite"
    )


def test_the_probe_knows_that_there_is_no_scaling():
    verdict = judge(steps(loss=falling(), grad_norm=norms({7}), backwards=[1] * 40, source="probe"))
    assert findings(verdict, "finite")[0].step == 7


def test_trainers_zero_beside_a_nan_norm_fails_even_under_scaling():
    verdict = judge(steps(loss=[3, 0], grad_norm=[1, nan]), {"finite": {"loss_scaling": True}})
    assert "how Trainer prints NaN" in said(verdict, "finite")
