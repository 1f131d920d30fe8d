"""The probe tells what is idle by design from what is cut off, and a GAN from other runs with two optimizers."""

import dataclasses
from pathlib import Path

import pytest

from farm.events.probe import OpposedOptimizers
from farm.model.context import Baseline
from tests.helpers.judging import findings, judge, report
from tests.probe.test_hook_failures import failures, probed

PROGRAM = Path(__file__).parents[1] / "programs" / "families.py"
WARNED = dict.fromkeys(["routed", "mixtures", "reused", "einsum", "checkpointed"], "idle-experts")
WARNED |= {"pooler": "unused-head", "backbone": "unused-head"}
CUT_OFF = {
    "dead-router": "1.pick.weight",
    "dead-layer": "1.branches.0.weight",
    "layer-skipped": "layers.3.weight",
    "after-a-stem": "blocks.3.weight",
    "gated-stack": "blocks.3.weight",
    "branch-skipped": "blocks.3.weight",
    "layer-drop": "blocks.3.weight",
    "dense-block-skipped": "blocks.3.weight",
    "mixture-skipped": "blocks.3.gate.weight",
    "skipped-in-experts": "experts.0.w3.weight",
    "skipped-in-shared-expert": "shared_experts.w3.weight",
    "bert-layer-skipped": "bert.encoder.layer.1.attention.self.query.weight",
    "own-head": "backbone.out.weight",
}
OPPOSED = {"gan": True, "gan-frozen": True, "one-loss": False, "unrelated": False}
CASES = [*WARNED, *CUT_OFF, *OPPOSED, "beside-a-copy"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    _, events = probed(tmp_path_factory.mktemp("families"), PROGRAM, *CASES)
    assert not failures(events)
    return lambda case: [dataclasses.replace(each, rank=None) for each in events if each.rank == CASES.index(case)]


@pytest.mark.parametrize("case", WARNED)
def test_what_is_idle_by_design_is_a_warning_and_is_said_to_be_unjudged(recorded, case):
    verdict = judge(recorded(case))
    assert not findings(verdict, "weights") and [each.code for each in verdict.warnings] == [WARNED[case]]
    assert report(verdict, "weights").note.startswith("not judged")
    assert not findings(judge(recorded(case), baseline=Baseline.of([verdict.trace] * 3)), "weights")


def test_a_head_that_no_optimizer_holds_is_not_expected_to_train(recorded):
    verdict = judge(recorded("beside-a-copy"))
    assert not findings(verdict, "weights") and not verdict.warnings


@pytest.mark.parametrize("case", CUT_OFF)
def test_what_is_cut_off_fails(recorded, case):
    assert CUT_OFF[case] in findings(judge(recorded(case)), "weights")[0].observed


@pytest.mark.parametrize("case", WARNED)
def test_what_trained_in_the_trusted_runs_must_still_train(recorded, case):
    trace = judge(recorded(case)).trace
    trace.facts["weights"] |= {"unused_heads": [], "idle_experts": 0}
    assert findings(judge(recorded(case), baseline=Baseline.of([trace] * 3)), "weights")


@pytest.mark.parametrize("case", OPPOSED)
def test_optimizers_are_opposed_only_if_one_loss_runs_through_the_other_model(recorded, case):
    assert any(isinstance(each, OpposedOptimizers) for each in recorded(case)) == OPPOSED[case]
    assert not findings(judge(recorded(case)), "weights")
