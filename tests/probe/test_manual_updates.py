"""Parameters that are updated by hand are not blamed on an optimizer. Those that never move are."""

import dataclasses
from pathlib import Path

import pytest

from tests.helpers.judging import falling, judge, report, said, steps
from tests.probe.test_hook_failures import failures, probed

HEALTHY = ["in place", "replaced", "rarely", "idle optimizer", "optimizer first"]
BROKEN = ["never", "optimizer never"]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    program, cases = Path(__file__).parents[1] / "programs" / "by_hand.py", [*HEALTHY, *BROKEN, "head only"]
    _, events = probed(tmp_path_factory.mktemp("by_hand"), program, ",".join(cases))
    assert not failures(events)
    return {case: [dataclasses.replace(e, rank=None) for e in events if e.rank == n] for n, case in enumerate(cases)}


@pytest.fixture(scope="module")
def verdicts(own):
    return {case: judge([*steps(loss=falling(150)), *events], {"loss_drop": False}) for case, events in own.items()}


@pytest.mark.parametrize("case", HEALTHY)
def test_updates_by_hand_pass_with_a_note(verdicts, case):
    assert not said(verdicts[case], "weights") and not verdicts[case].warnings
    assert "no optimizer step that the probe knows" in report(verdicts[case], "weights").note


def test_layers_that_the_updates_by_hand_leave_out_are_a_warning(verdicts):
    (warning,) = verdicts["head only"].warnings
    assert (warning.code, sorted(warning.observed)) == ("never-moved", ["[4, 4]", "[4]"])


@pytest.mark.parametrize("case", BROKEN)
def test_weights_that_never_move_fail(verdicts, case):
    assert "never steps" in said(verdicts[case], "weights")


@pytest.mark.parametrize("case, falls", [("in place", True), ("replaced", True), ("never", False)])
def test_the_losses_of_updates_by_hand_speak_for_a_sparse_log(own, case, falls):
    printed = steps(25, 25, loss=[0.5, 0.2, 0.6, 0.1, 0.4, 0.2])
    assert bool(said(judge([*printed, *own[case]], {"weights": False}), "loss_drop")) != falls
