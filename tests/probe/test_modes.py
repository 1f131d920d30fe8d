"""The `modes` check, on real training under the probe."""

import dataclasses
import re
from pathlib import Path

import pytest

from farm.events import Metrics
from farm.events.probe import HookFailed
from tests.helpers.judging import falling, findings, judge, report, steps
from tests.probe.test_hook_failures import probed

PROGRAM = Path(__file__).parents[1] / "programs" / "modes.py"
EVAL, TRAIN = "trains-in-eval-mode", "evaluates-in-train-mode"
RANDOM, FUTURE = "random-at-inference", "sees-future-tokens"
# For each fault: its code, whether it fails the stage, its step, what its message says, and the line that it names.
FAULTS = {
    "left_in_eval": (EVAL, True, 5, "model trains in eval mode from step 5.*dropout.*evaluation", "model.eval()"),
    "left_in_eval_late": (EVAL, True, 21, "call `train", "model.eval()"),
    "functional_dropout_left_in_eval": (EVAL, True, 5, "dropout", "model.eval()"),
    "batch_norm_left_in_eval": (EVAL, False, 5, "batch norm", "model.eval()"),
    "pretrained_part_in_eval": (EVAL, False, 1, r"model\.0 trains", "net().eval()"),
    "dropout_turned_off_late": (EVAL, False, 5, "it was put in eval mode", "if step > 4"),
    "mode_set_by_value": (EVAL, False, 5, "late.py:1", None),
    "evaluation_by_name": (TRAIN, False, 4, "model is evaluated in train mode.*batch norm", "model(batch()"),
    "evaluation_by_loss": (TRAIN, False, 4, "dropout still active", "model(batch()"),
    "evaluation_by_accuracy": (TRAIN, False, 4, "batch norm still active", "model(x).sign()"),
    "evaluation_by_metric": (TRAIN, False, 4, "logs val_loss", "model(batch()"),
    "evaluation_with_gradients": (TRAIN, False, 4, "logs val_loss", None),
    "evaluation_at_each_step": (TRAIN, False, 0, "call `eval", "model(x_val)"),
    "infer_in_train_mode": (TRAIN, False, None, "model is evaluated", "model(batch()"),
    "infer_dropout": (RANDOM, False, None, r"model\.1 applies dropout.*self.training", "F.dropout(x, 0.2)"),
    "infer_attention_dropout": (RANDOM, True, None, "attention dropout", "dropout_p=0.1"),
    "infer_dropout_made_in_forward": (RANDOM, False, None, "__init__", "nn.Dropout(0.2)(x)"),
    "infer_noise": (RANDOM, False, None, r"model\.1 draws random numbers", "def forward"),
    "no_mask": (FUTURE, True, 1, r"model\.layers\.0 attends with no causal mask", "scaled_dot_product"),
    "shifted_logits": (FUTURE, True, 1, "self_attn attends with no causal mask", "self.layers("),
    "mask_off_by_one": (FUTURE, True, 1, "leaves later positions visible", "scaled_dot_product"),
    "mask_of_floats": (FUTURE, True, 1, "leaves later positions visible", "scaled_dot_product"),
    "one_layer_unmasked": (FUTURE, False, 1, r"model\.layers\.1 attends", "scaled_dot_product"),
    "mask_transposed": (FUTURE, True, 1, r"model\.layers\.0 gives attention weight", "def forward"),
    "softmax_over_queries": (FUTURE, True, 1, "softmax over the keys", "def forward"),
    "bidirectional": (FUTURE, True, 1, "is bidirectional", "layer(x)[0]"),
    "centred_convolution": (FUTURE, False, 1, "padded on both sides", "nn.Conv1d"),
    "mean_over_time": (FUTURE, False, 1, "begin with the same token", "def forward"),
    "router_sees_all": (FUTURE, False, 1, r"model\.layers\.1 makes outputs depend on later", "def forward"),
    "mean_over_blocks": (FUTURE, False, 1, r"model\.layers\.0 makes outputs depend on later", "def forward"),
    "across_samples": (FUTURE, False, 1, "batch_first", None),
    "decoder_unmasked": (FUTURE, False, 1, r"decoder\.layers\.0\.self_attn", "tgt_mask"),
}
HEALTHY = [
    *("healthy", "left_in_eval_with_no_effect", "frozen_batch_norm", "linear_probe", "adversarial_examples"),
    *("eval_mode_at_the_step", "preference_tuning", "agent", "teacher_and_self_conditioning", "recalibration"),
    *("reentrant_checkpointing", "infer_after_a_trial_pass", "infer_vae", "infer_layer_drop", "infer_monte_carlo"),
    *("causal", "prefix_model", "masked_model", "translation", "unusual_modules"),
    *("causal_by_other_means", "causal_in_bfloat16", "norm_over_batch", "tracing_changes_nothing"),
]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    cases = [*FAULTS, *HEALTHY]
    _, events = probed(tmp_path_factory.mktemp("modes"), PROGRAM, ",".join(cases))
    assert not [event for event in events if isinstance(event, HookFailed)]
    return {case: [dataclasses.replace(e, rank=None) for e in events if e.rank == n] for n, case in enumerate(cases)}


def verdict_of(events, case, checks=None):
    return judge(events[case], checks, kind="infer" if case.startswith("infer") else "train")


def reported(verdict):
    return [each for each in (*verdict.findings, *verdict.warnings) if each.check == "modes"]


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_reported_with_its_cause_and_line(events, case):
    code, fails, step, says, line = FAULTS[case]
    verdict = verdict_of(events, case)
    (finding,) = reported(verdict)
    assert (finding.code, bool(findings(verdict, "modes")), finding.step) == (code, fails, step)
    assert re.search(says, finding.message), finding.message
    assert finding.cause.part == "forward"
    if line:
        assert line in PROGRAM.read_text().splitlines()[int(finding.cause.source.split(":")[1]) - 1]
    assert not reported(verdict_of(events, case, {"modes": {"allow": [code]}}))


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_look_alike_passes(events, case):
    verdict = verdict_of(events, case)
    assert not reported(verdict)
    assert report(verdict, "modes").status == "passed"


def test_gradients_are_traced_unless_that_would_run_the_model_again(events):
    cases = "causal_by_other_means", "causal_in_bfloat16", "tracing_changes_nothing", "causal"
    assert ["gradients" in report(verdict_of(events, case), "modes").note for case in cases] == [True] * 3 + [False]


def test_the_note_says_what_was_examined(events):
    note = report(verdict_of(events, "healthy"), "modes").note
    assert note == "it examined the mode of dropout and batch norm in training, randomness in eval mode"
    note = report(verdict_of(events, "causal"), "modes").note
    assert "causality (6 layers and samples that begin alike)" in note and "no pass in eval mode" in note


def test_it_is_left_out_for_a_plain_log_and_says_why_it_saw_nothing_under_the_probe():
    assert "modes" not in [each.name for each in judge(steps(loss=falling())).checks]
    seen = report(judge([Metrics(source="probe", step=1, values={"lr": 0.1})]), "modes")
    assert (seen.status, seen.note) == ("not run", "the probe saw no module being trained or evaluated")
