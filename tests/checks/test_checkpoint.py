import pytest

from farm.events.artifacts import Checkpoint
from farm.events.probe import Saved
from tests.helpers.judging import falling, findings, judge, steps


def is_stale(saved_step, saved_after=None, printed=None, updates=80, **stage):
    events = steps(source="probe", loss=falling(updates), backwards=[2] * updates)
    events += steps(printed[0], printed[1], loss=falling(printed[2])) if printed else []
    events += [Saved(update=saved_after, labels=[saved_step])] if saved_after else []
    verdict = judge([*events, Checkpoint(path="last.pt", tensors=2, step=saved_step)], checkpoint="last.pt", **stage)
    return [each.code for each in findings(verdict, "checkpoint")] == ["stale-step"]


@pytest.mark.parametrize(
    ("step", "printed"),
    [(79, (0, 1, 80)), (160, None), (8, (1024, 1024, 8)), (19, (1, 1, 80))],
    ids=["from 0", "micro-batches", "rollouts", "within its epoch"],
)
def test_a_checkpoint_is_judged_by_when_it_was_saved(step, printed):
    assert not is_stale(step, 80, printed) and not is_stale(step, 79, printed)
    assert is_stale(step // 2, 40, printed)


def test_a_resume_that_is_named_in_micro_batches_may_save_its_updates():
    assert not is_stale(80, 40, updates=40, kind="resume", from_step=80)
    assert is_stale(60, 20, updates=40, kind="resume", from_step=80)


def test_without_a_seen_save_the_step_must_be_the_last():
    assert not is_stale(79, printed=(1, 1, 80)) and not is_stale(80, printed=(2, 2, 80))
    assert is_stale(45, printed=(1, 1, 80))
