"""The probe under megatron-core, and the cases of tests/probe/test_stacks.py that `make test` has no time for."""

import pytest

from tests.field.test_frameworks import PYTHON
from tests.helpers.judging import findings, report, said
from tests.helpers.stacks import EVERY, STEPS, Cases, assert_followed, assert_quiet, assert_steps_seen

MIXED = [
    "linked",
    "views",
    "flat",
    "main_grad",
    "decoupled",
    "detached-dead",
    "shards-dead",
    "flat-dead",
    "shards-left_out",
]
MEGATRON = ["bf16", "distributed-loads", "distributed-fp32", "pp-fp16", "tp-dp-distributed"]


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    cases = [*MEGATRON, "pp-dp-distributed-dead", "unsynced"]
    return Cases(tmp_path_factory.mktemp("megatron"), "megatron_gpt.py", *cases, python=PYTHON)


@pytest.mark.parametrize("case", MEGATRON)
def test_megatron_passes_with_its_own_loss_norm_and_skipped_steps(megatron, case):
    passed = ["weights", "grad_sync", "loop", "data", "modes", *["rank_sync"] * (case != "pp-fp16")]
    assert_quiet(megatron.judge(case, EVERY, steps=2 * STEPS), *passed, steps=2 * STEPS)
    truth, last = megatron.truth(case), int(case == "pp-fp16")
    assert megatron.series(case, "loss", last) == pytest.approx([each["loss"] for each in truth], rel=1e-4)
    for norm, each in zip(megatron.series(case, "grad_norm"), truth, strict=True):
        assert each["skipped"] or norm == pytest.approx(each["grad_norm"], rel=1e-4)
    if case == "pp-fp16":
        assert truth[0]["skipped"] and megatron.series(case, "skipped") == [each["skipped"] for each in truth]


def test_megatrons_faults_are_named(megatron):
    (finding,) = megatron.judge("pp-dp-distributed-dead").findings
    assert (finding.code, finding.observed) == ("no-gradient", ["decoder.layers.0.mlp.linear_fc1.weight"])
    assert "different weights after step 1" in said(megatron.judge("unsynced"), "rank_sync")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("mixed"), "mixed_precision.py", *MIXED)


@pytest.mark.parametrize("case", MIXED)
def test_other_ways_to_keep_master_weights_and_gradients(mixed, case):
    assert_followed(mixed, case)


@pytest.fixture(scope="module")
def titan(tmp_path_factory):
    cases = ["sgd", "pipeline", "pipeline-unsharded", "pipeline-dead", "sharded_scaler-clips_scaled"]
    return Cases(tmp_path_factory.mktemp("titan"), "titan.py", *cases, is_resumed=True)


def test_an_optimizer_without_state_takes_a_dummy_step_at_each_save(titan):
    assert_quiet(titan.judge("sgd", {"grad_sync": {"every": 1}}), "weights", "loop")
    assert_quiet(*titan.resume("sgd", "sgd-loads"), "resume", "weights", "loop")


def test_a_pipeline_of_sharded_stages(titan):
    verdict = titan.judge("pipeline", EVERY)
    assert_quiet(verdict, "weights", "grad_sync", "loop")
    assert titan.series("pipeline", "loss", rank=1) == pytest.approx(titan.truth("pipeline"), rel=1e-4)
    assert report(verdict, "rank_sync").status == "not run" and "a shard" in report(verdict, "rank_sync").note
    assert [each.observed for each in titan.judge("pipeline-dead").findings] == [["gain.weight"]]


def test_ranks_that_build_the_whole_model_and_run_one_stage_are_no_replicas(titan):
    assert_quiet(titan.judge("pipeline-unsharded", EVERY), "weights", "grad_sync", "loop")


def test_clipping_before_a_sharded_scaler_unscales(titan):
    assert findings(titan.judge("sharded_scaler-clips_scaled"), "loop")[0].code == "clipping-before-unscale"


def test_deepspeed_with_replicas_and_with_a_dead_layer(tmp_path):
    cases = ["pipeline-replicas", "unmanaged-zero2", "pipeline-dead", "unmanaged-dead"]
    engines = Cases(tmp_path, "deepspeed_engines.py", *cases)
    assert_quiet(engines.judge("pipeline-replicas", EVERY), "weights", "grad_sync", "rank_sync", "data")
    assert_steps_seen(engines, "unmanaged-zero2", "rank_sync")
    assert [each.observed for each in engines.judge("pipeline-dead").findings] == [["5.weight"]]
    assert [each.observed for each in engines.judge("unmanaged-dead").findings] == [["gain.weight"]]
