"""The mechanisms of Megatron, torchtitan and DeepSpeed's pipelines, on real ranks. tests/field has more cases."""

import pytest

from tests.helpers.judging import report, said
from tests.helpers.stacks import Cases, assert_followed, assert_quiet, assert_steps_seen

MIXED = ["detached", "shards", "detached-left_out", "decoupled-dead", "linked-not_copied"]
OTHERS = ["detached-unsynced", "linked-cut_off", "linked-freed", "unrelated"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("mixed"), "mixed_precision.py", *MIXED, *OTHERS)


@pytest.mark.parametrize("case", MIXED)
def test_master_weights_main_grad_and_a_custom_backward_are_followed(mixed, case):
    assert_followed(mixed, case)


def test_replicas_that_drift_behind_master_weights_fail(mixed):
    assert "different weights after step 1" in said(mixed.judge("detached-unsynced"), "rank_sync")


def test_a_master_that_stops_getting_its_gradient_is_a_warning(mixed):
    (warning,) = mixed.judge("linked-cut_off").warnings
    assert (warning.code, warning.observed) == ("stopped-training", ["body.bias"])


def test_a_loss_whose_memory_was_freed_is_not_read(mixed):
    assert not said(mixed.judge("linked-freed"), "finite")
    assert mixed.series("linked-freed", "backwards") == [2] * 8


def test_a_check_that_saw_no_parameter_is_not_run_and_says_why(mixed):
    verdict = mixed.judge("unrelated")
    for check in (report(verdict, "weights"), report(verdict, "rank_sync")):
        assert check.status == "not run" and "no model's parameters match" in check.note


SOUND = ["plain", "stale", "summed", "summed-freed", "freed-stale", "averaged", "clips_model_first", "scaler", "twin"]
UNSOUND = {
    "not_cleared": "gradients-not-cleared",
    "not_cleared-averaged": "gradients-not-cleared",
    "wiped": "gradients-discarded",
    "clips_model": "clipping-no-effect",
    "clips_late": "clipping-no-effect",
    "scaler-clips_scaled": "clipping-before-unscale",
    "twin-not_copied": "never-moved",
}


@pytest.fixture(scope="module")
def handover(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("handover"), "handover.py", *SOUND, *UNSOUND, "hooks-not_cleared")


@pytest.mark.parametrize("case", SOUND)
def test_gradients_are_followed_to_their_masters(handover, case):
    verdict = handover.judge(case)
    assert_quiet(verdict, "loop", "weights")
    assert "could not" not in report(verdict, "loop").note


@pytest.mark.parametrize("case", UNSOUND)
def test_missteps_on_the_way_to_the_masters(handover, case):
    verdict = handover.judge(case)
    assert [each.code for each in (*verdict.findings, *verdict.warnings)] == [UNSOUND[case]]
    assert "not_cleared" not in case or "clear the model's too" in verdict.warnings[0].message


def test_gradients_that_hooks_hand_over_are_said_not_to_be_followed(handover):
    verdict = handover.judge("hooks-not_cleared")
    assert_quiet(verdict)
    assert "could not follow the gradients: hooks" in report(verdict, "loop").note


@pytest.fixture(scope="module")
def titan(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("titan"), "titan.py", "adam", "sharded_scaler", is_resumed=True)


def test_the_dummy_step_of_a_distributed_checkpoint_is_no_update(titan):
    assert_quiet(titan.judge("adam", {"grad_sync": {"every": 1}}), "weights", "loop")
    assert titan.series("adam", "lr")[:4] == pytest.approx([0, 0.01 / 3, 0.02 / 3, 0.01])
    healthy, forgetful, tried = titan.resume("adam", "adam-loads", "adam-forgetful", "adam-after_a_trial")
    assert_quiet(healthy, "resume", "weights", "loop")
    assert not tried.findings and tried.last_step == 8
    assert "optimizer" in said(forgetful, "resume")


def test_the_steps_that_a_sharded_scaler_skips(titan):
    assert_quiet(titan.judge("sharded_scaler", {"grad_sync": {"every": 1}}), "finite", "weights", "loop")
    assert [step for step, flag in enumerate(titan.series("sharded_scaler", "skipped"), 1) if flag] == [1, 2, 7]
    assert all(loss < 3 for loss in titan.series("sharded_scaler", "loss"))


def test_deepspeed_steps_wherever_its_pipeline_or_the_script_decides(tmp_path):
    engines = Cases(tmp_path, "deepspeed_engines.py", "pipeline", "unmanaged")
    assert_steps_seen(engines, "pipeline")
    assert_steps_seen(engines, "unmanaged")
