"""Parameters that are updated by hand are not blamed on an optimizer. Those that never move are."""

import dataclasses
from pathlib import Path

import pytest

from tests.helpers.judging import falling, judge, report, said, steps
from tests.probe.test_hook_failures import failures, probed

HEALTHY = ["in place", "replaced", "rarely", "idle optimizer", "optimizer first"]
BROKEN = ["never", "optimizer never"]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    program, cases = Path(__file__).parents[1] / "programs" / "by_hand.py", HEALTHY + BROKEN
    _, events = probed(tmp_path_factory.mktemp("by_hand"), program, ",".join(cases))
    assert not failures(events)
    own = {case: [dataclasses.replace(e, rank=None) for e in events if e.rank == n] for n, case in enumerate(cases)}
    return {case: judge([*steps(loss=falling(150)), *own[case]], {"loss_drop": False}) for case in cases}


@pytest.mark.parametrize("case", HEALTHY)
def test_updates_by_hand_pass_with_a_note(verdicts, case):
    assert not said(verdicts[case], "weights")
    assert "no optimizer step that the probe knows" in report(verdicts[case], "weights").note


@pytest.mark.parametrize("case", BROKEN)
def test_weights_that_never_move_fail(verdicts, case):
    assert "never steps" in said(verdicts[case], "weights")
