import pytest

from tests.helpers.judging import falling, findings, judge, said, steps


def verdict_of(norms, checks=None):
    return judge(steps(loss=falling(len(norms)), grad_norm=norms), checks)


def test_stuck_at_zero():
    verdict = verdict_of([1.9] * 9 + [0] * 9)
    assert said(verdict, "grad_norm") == "grad_norm has been 0 since step 10; it was 1.9 at step 9"
    assert verdict.findings[0].step == 12


@pytest.mark.parametrize(
    "norms", [[1] * 3 + [1e6] * 20, [1] * 20 + [500] * 20, [1] * 10 + [1.3**step for step in range(40)]]
)
def test_exploding(norms):
    assert "exploded" in said(verdict_of(norms), "grad_norm")


@pytest.mark.parametrize(
    "norms",
    [
        [0, 0, *[1] * 30],
        [*[1] * 20, 900, 300, *[1] * 20],
        [1000 * 0.8**step for step in range(40)],
        [0.1 * n for n in range(1, 90)],
    ],
)
def test_healthy_look_alikes(norms):
    assert verdict_of(norms).status == "passed"


def test_a_stated_maximum():
    assert findings(verdict_of([1] * 9 + [11], {"grad_norm": {"max": 10}}), "grad_norm")[0].step == 10
