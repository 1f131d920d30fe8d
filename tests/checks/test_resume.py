import pytest

from tests.helpers.judging import falling, findings, judge, said, steps

LOSSES, RATES = falling(noise=0.02), [0.001 * (1 - step / 50) for step in range(40)]


def resumed(losses=LOSSES[20:], rates=RATES[20:], start=21, trained=40, **stage):
    original = judge(steps(loss=LOSSES[:trained], lr=RATES[:trained])).trace
    return judge(steps(start, loss=losses, lr=rates), original=original, **{"kind": "resume", "from_step": 20} | stage)


def test_within_two_thousandths_passes_and_beyond_fails():
    assert resumed([loss * 1.0015 for loss in LOSSES[20:]]).status == "passed"
    verdict = resumed([LOSSES[20], *(loss * 1.003 for loss in LOSSES[21:])])
    assert (
        verdict.findings[0].step == 22
        and "by inference" in said(verdict, "resume")
        and "optimizer" in said(verdict, "resume")
    )


@pytest.mark.parametrize("start", [1, 20, 22])
def test_it_must_start_at_the_next_step(start):
    verdict = resumed(LOSSES[start - 1 :], RATES[start - 1 :], start)
    assert f"starts at step {start}" in said(verdict, "resume") and "expected step 21" in said(verdict, "resume")


def test_a_sparse_log_starts_at_its_next_line():
    original = judge(steps(5, 5, loss=LOSSES[4::5])).trace
    assert judge(steps(25, 5, loss=LOSSES[24::5]), original=original, kind="resume", from_step=20).status == "passed"


def test_with_no_overlap_it_must_be_nearer_the_end():
    assert resumed(trained=20).status == "passed"
    assert "nearer the start of training" in said(resumed(LOSSES[:20], trained=20), "resume")
    assert "back at its first value" in said(resumed(rates=RATES[:20], trained=20), "resume")


def test_rl_need_not_repeat_values_but_its_rate_must_go_on():
    assert resumed([9] * 20, profile="rl").status == "passed"
    assert "scheduler" in said(resumed(rates=RATES[:20], profile="rl"), "resume")


def test_loss_drop_stands_in_only_where_there_is_no_curve_to_follow():
    assert findings(judge(steps(21, loss=[1] * 20), kind="resume", from_step=20), "loss_drop")
    assert "loss_drop" not in [check.name for check in resumed().checks]
