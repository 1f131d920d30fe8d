"""The mechanisms of Megatron, torchtitan and DeepSpeed's pipelines, on real ranks."""

import json
from pathlib import Path

import pytest

from farm.events import Metrics
from farm.events.codec import read_events
from tests.helpers.judging import findings, judge, report, said
from tests.probe.test_hook_failures import failures, probed

PROGRAMS = Path(__file__).parents[1] / "programs" / "stacks"
STEPS, EVERY = 8, {"grad_sync": {"every": 2}}
WAYS = ["detached", "linked", "shards", "views", "flat", "main_grad", "decoupled"]
FAULTS = {
    **{f"{way}-dead": ("no-gradient", ["gain.weight"]) for way in ("detached", "shards", "flat", "decoupled")},
    "detached-left_out": ("not-in-optimizer", ["head.weight", "head.bias"]),
    "shards-left_out": ("not-in-optimizer", ["head.weight", "head.bias"]),
    "linked-not_copied": ("never-moved", ["body.weight"]),
}


class Cases:
    def __init__(self, folder, program, *cases, **options):
        self._folder = folder
        probed(folder, "-B", PROGRAMS / program, *cases, resumed_at=[], **options)

    def events(self, case):
        events = list(read_events(self._folder / case / "events"))
        assert not failures(events), [each for each in events if hasattr(each, "hook")]
        return events

    def judge(self, case, checks=None, **stage):
        return judge(self.events(case), {"loss_drop": False} | (checks or {}), **{"steps": STEPS} | stage)

    def series(self, case, name, rank=0):
        return [each.values[name] for each in self.events(case) if isinstance(each, Metrics) and each.rank == rank]

    def losses(self, case):
        return pytest.approx(json.loads((self._folder / case / "losses.json").read_text()), rel=1e-4)


def assert_quiet(verdict, *passed):
    assert not [each.message for each in (*verdict.findings, *verdict.warnings)]
    assert verdict.last_step == STEPS
    assert {name: report(verdict, name).status for name in passed} == dict.fromkeys(passed, "passed")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    cases = [*WAYS, *FAULTS, "detached-unsynced", "unrelated"]
    return Cases(tmp_path_factory.mktemp("mixed"), "mixed_precision.py", *cases)


@pytest.mark.parametrize("way", WAYS)
def test_master_weights_main_grad_and_a_custom_backward_are_followed(mixed, way):
    verdict = mixed.judge(way, EVERY)
    assert_quiet(verdict, "weights", "rank_sync", "grad_sync", "grad_norm", "loop", "data", "modes")
    assert verdict.trace.facts["weights"]["trainable"] == 168
    assert all(0.5 < loss < 3 for loss in mixed.series(way, "loss"))


@pytest.mark.parametrize("case", FAULTS)
def test_a_parameter_that_does_not_train_behind_them_is_named(mixed, case):
    (finding,) = mixed.judge(case).findings
    assert (finding.code, finding.observed) == FAULTS[case]


def test_replicas_that_drift_behind_master_weights_fail(mixed):
    assert "different weights after step 1" in said(mixed.judge("detached-unsynced"), "rank_sync")


def test_a_check_that_saw_no_parameter_is_not_run_and_says_why(mixed):
    verdict = mixed.judge("unrelated")
    for check in (report(verdict, "weights"), report(verdict, "rank_sync")):
        assert check.status == "not run" and "no model's parameters match" in check.note


@pytest.fixture(scope="module")
def titan_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("titan")


@pytest.fixture(scope="module")
def titan(titan_folder):
    cases = "adam sgd pipeline pipeline-unsharded pipeline-dead sharded_scaler sharded_scaler-clips_scaled"
    return Cases(titan_folder, "titan.py", *cases.split(), is_resumed=True)


@pytest.fixture(scope="module")
def resumed(titan, titan_folder):
    (folder := titan_folder / "resumed").mkdir()
    for name in ("adam", "sgd"):
        (folder / name).symlink_to(titan_folder / name)
    return Cases(folder, "titan.py", "adam-loads", "sgd-loads", "adam-forgetful", resumes=True, from_step=4)


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_the_dummy_step_of_a_distributed_checkpoint_is_no_update(titan, resumed, kind):
    original = titan.judge(kind, {"grad_sync": {"every": 1}})
    assert_quiet(original, "weights", "loop")
    assert titan.series(kind, "lr")[:4] == pytest.approx([0, 0.01 / 3, 0.02 / 3, 0.01])
    verdict = resumed.judge(f"{kind}-loads", kind="resume", from_step=4, original=original.trace)
    assert_quiet(verdict, "resume", "weights", "loop")


def test_a_resume_that_loses_the_optimizer_still_fails(titan, resumed):
    verdict = resumed.judge("adam-forgetful", kind="resume", from_step=4, original=titan.judge("adam").trace)
    assert "optimizer" in said(verdict, "resume")


def test_a_pipeline_of_sharded_stages(titan):
    verdict = titan.judge("pipeline", EVERY)
    assert_quiet(verdict, "weights", "grad_sync", "loop")
    assert titan.series("pipeline", "loss", rank=1) == titan.losses("pipeline")
    assert report(verdict, "rank_sync").status == "not run" and "a shard" in report(verdict, "rank_sync").note
    assert [each.observed for each in titan.judge("pipeline-dead").findings] == [["gain.weight"]]


def test_ranks_that_build_the_whole_model_and_run_one_stage_are_no_replicas(titan):
    assert_quiet(titan.judge("pipeline-unsharded", EVERY), "weights", "grad_sync", "loop")


def test_the_steps_that_a_sharded_scaler_skips(titan):
    verdict = titan.judge("sharded_scaler", {"grad_sync": {"every": 1}})
    assert_quiet(verdict, "finite", "weights", "loop")
    assert [step for step, flag in enumerate(titan.series("sharded_scaler", "skipped"), 1) if flag] == [1, 2, 7]
    assert all(loss < 3 for loss in titan.series("sharded_scaler", "loss"))
    assert findings(titan.judge("sharded_scaler-clips_scaled"), "loop")[0].code == "clipping-before-unscale"


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    cases = ["pipeline", "pipeline-replicas", "pipeline-dead", "unmanaged", "unmanaged-zero2", "unmanaged-dead"]
    return Cases(tmp_path_factory.mktemp("engines"), "deepspeed_engines.py", *cases)


@pytest.mark.parametrize("case", ["pipeline", "pipeline-replicas", "unmanaged", "unmanaged-zero2"])
def test_deepspeed_steps_wherever_its_pipeline_or_the_script_decides(engines, case):
    verdict = engines.judge(case, EVERY)
    assert_quiet(verdict, "weights", "grad_sync", "grad_norm", *["rank_sync"] * (case != "pipeline"))
    assert said(engines.judge(case, {"grad_sync": {"every": 1}}), "grad_sync")
    if case != "pipeline-replicas":
        assert verdict.trace.curves["probe/loss"].values == engines.losses(case)


def test_a_dead_layer_is_named_under_both(engines):
    assert [each.observed for each in engines.judge("pipeline-dead").findings] == [["3.weight"]]
    assert [each.observed for each in engines.judge("unmanaged-dead").findings] == [["gain.weight"]]
