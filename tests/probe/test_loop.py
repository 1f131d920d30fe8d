"""Real loops under the probe: each fault is named with its cause, and each look-alike passes in silence."""

import dataclasses
from pathlib import Path

import pytest

from tests.helpers.judging import judge, report
from tests.probe.test_hook_failures import failures, probed

LOOPS = Path(__file__).parents[1] / "programs" / "loops"
FAILS, WARNS = "finding", "warning"
# Each has its code, how it is reported, the last step at which it may be, and words of its message.
FAULTS = {
    "missteps.never_cleared": ("gradients-not-cleared", WARNS, 3, "the gradients are not cleared"),
    "missteps.head_never_cleared": ("gradients-not-cleared", WARNS, 3, "of head.weight, head.bias are"),
    "missteps.cleared_every_other_step": ("gradients-not-cleared", WARNS, 4, "not cleared"),
    "missteps.not_cleared_in_second_phase": ("gradients-not-cleared", WARNS, 14, "not cleared"),
    "missteps.not_cleared_later": ("gradients-not-cleared", WARNS, 36, "not cleared"),
    "missteps.closure_never_clears": ("gradients-not-cleared", WARNS, 3, "not cleared"),
    "missteps.critic_never_cleared": ("gradients-not-cleared", WARNS, 3, "the Adam optimizer from"),
    "missteps.generator_loss_trains_critic": ("gradients-leak", WARNS, 3, "for another optimizer"),
    "missteps.generator_steps_first": ("gradients-leak", WARNS, 2, "for another optimizer"),
    "missteps.critic_loss_trains_generator": ("gradients-leak", WARNS, 2, "for another optimizer"),
    "missteps.micro_batches_wiped": ("gradients-discarded", FAILS, 3, "2 backward passes in each update"),
    "missteps.epoch_tail_wiped": ("epoch-tail-discarded", WARNS, 3, "3 backward passes left over"),
    "missteps.first_loss_wiped": ("gradients-discarded", WARNS, 3, "1 backward pass in each update"),
    "missteps.cleared_before_step": ("gradients-discarded", FAILS, 2, "between backward() and the step"),
    "missteps.cleared_before_second_optimizer": ("gradients-discarded", WARNS, 2, "between backward() and the step"),
    "missteps.step_before_backward": ("step-before-backward", FAILS, 3, "before backward()"),
    "missteps.stepped_twice": ("stepped-twice", WARNS, 4, "already applied"),
    "missteps.in_two_optimizers": ("stepped-twice", WARNS, 2, "of head.weight, head.bias that another"),
    "missteps.optimizer_made_each_step": ("optimizer-recreated", WARNS, 3, "momentum is lost"),
    "missteps.clip_after_step": ("clipping-no-effect", FAILS, 3, "after the optimizer has applied"),
    "missteps.clip_before_backward": ("clipping-no-effect", FAILS, 2, "runs before backward()"),
    "missteps.clip_used_generator": ("clipping-no-effect", WARNS, 3, "generator that is used up"),
    "missteps.clip_other_model": ("clipping-no-effect", WARNS, 3, "other parameters"),
    "missteps.clip_every_micro_batch": ("clipping-every-micro-batch", WARNS, 2, "3 backward passes"),
    "missteps.clip_before_unscale": ("clipping-before-unscale", FAILS, 1, "loss scale of 65536"),
    "missteps.clip_before_fused_unscale": ("clipping-before-unscale", FAILS, 1, "scaler.unscale_"),
    "missteps.step_without_scaler": ("gradients-not-unscaled", FAILS, 1, "scaler.step"),
    "missteps.one_loss_not_scaled": ("loss-not-scaled", WARNS, 2, "scaler.scale(loss)"),
    "missteps.scaler_never_updated": ("scaler-not-updated", WARNS, 2, "scaler.update()"),
    "missteps.scaler_made_each_step": ("scaler-not-updated", WARNS, 3, "a new GradScaler"),
    "paces.cosine_per_batch": ("scheduler-too-fast", WARNS, 3, "lowest value after 4 updates"),
    "paces.warm_cosine_per_batch": ("scheduler-too-fast", WARNS, 3, "sized in epochs"),
    "paces.milestones_per_batch": ("scheduler-too-fast", WARNS, 3, "sized in epochs"),
    "paces.steps_per_batch": ("scheduler-too-fast", WARNS, 3, "a thousandth after 6 updates"),
    "paces.plateau_per_batch": ("scheduler-too-fast", WARNS, 3, "with the validation loss"),
    "paces.cosine_too_short": ("scheduler-too-fast", WARNS, 13, "rising again"),
    "paces.per_micro_batch": ("scheduler-too-fast", WARNS, 5, "after every micro-batch"),
    "paces.twice": ("scheduler-too-fast", WARNS, 3, "2 times an update"),
    "paces.linear_per_epoch": ("scheduler-too-slow", WARNS, 4, "sized for 24 steps"),
    "paces.one_cycle_per_epoch": ("scheduler-too-slow", WARNS, 10, "only once an epoch"),
    "paces.sized_in_micro_batches": ("scheduler-too-slow", WARNS, 5, "one for each micro-batch"),
    "paces.warm_up_too_long": ("warm-up-too-long", WARNS, 5, "gives it only 24 steps"),
    "paces.own_warm_up_too_long": ("warm-up-too-long", WARNS, 24, "still warming up"),
    "paces.own_warm_up_per_epoch": ("warm-up-too-long", WARNS, 36, "not once in 6"),
    "paces.zero_early": ("zero-lr", WARNS, 13, "0 since step 11"),
    "paces.before_optimizer": ("scheduler-before-optimizer", WARNS, 3, "first rate is skipped"),
    "paces.optimizer_replaced": ("scheduler-wrong-optimizer", WARNS, 3, "the AdamW optimizer from"),
    "paces.both_on_the_critic": ("scheduler-wrong-optimizer", WARNS, 3, "steps with no schedule"),
    "paces.overwritten": ("scheduler-overwritten", WARNS, 6, "overwritten with 0.01"),
    "paces.made_each_epoch": ("scheduler-recreated", WARNS, 13, "made anew"),
    "paces.given_the_loss": ("scheduler-given-metric", WARNS, 16, "given a metric"),
    "paces.own_per_micro_batch": ("scheduler-too-fast", WARNS, 5, "run its course after 8 updates"),
    "paces.own_per_epoch": ("scheduler-too-slow", WARNS, 4, "sized for 24 steps"),
    "paces.own_per_batch": ("scheduler-too-fast", WARNS, 3, "sized in epochs"),
    "forgotten.never_stepped": ("scheduler-not-stepped", WARNS, 9, "never been stepped"),
    "forgotten.rate_of_zero": ("zero-lr", WARNS, 10, "for all 10 updates"),
}
WEIGHTS = {
    "midway.frozen": ("stopped-training", WARNS, 23, "been frozen since"),
    "midway.frozen_late": ("stopped-training", WARNS, 89, "been frozen since"),
    "midway.detached": ("stopped-training", WARNS, 23, "had no gradient since"),
    "midway.detached_early": ("stopped-training", WARNS, 8, "had no gradient since step 5"),
    "midway.head_never_used": ("no-gradient", FAILS, 64, "heads.1.weight"),
    "midway.replaced": ("not-in-optimizer", FAILS, 16, "replaced in the model"),
    "midway.recalibrated": ("not-in-optimizer", FAILS, 16, "by step 14, but not in the optimizer: norm.weight"),
    "midway.grown": ("not-in-optimizer", WARNS, 16, "added to the model"),
    "midway.layers_in_a_list": ("not-in-optimizer", WARNS, 2, "extras.1.weight"),
    "midway.parameter_in_a_dict": ("not-in-optimizer", WARNS, 2, "extras.shift; use nn.ModuleList"),
    "midway.bf16_average": ("updates-rounded-away", WARNS, 7, "the moving average in average"),
    "midway.left_out": ("stopped-training", WARNS, 23, "left out of the optimizer"),
    "midway.group_dropped": ("stopped-training", WARNS, 23, "left out of the optimizer"),
    "midway.group_set_to_zero": ("zero-lr", WARNS, 23, "body.weight, body.bias"),
    "midway.group_at_zero": ("zero-lr", WARNS, 4, "of 0 since step 1"),
    "midway.unfrozen": ("not-in-optimizer", WARNS, 23, "add_param_group()"),
    "midway.bf16_weights": ("updates-rounded-away", FAILS, 5, "bfloat16 rounds away the updates of body.weight"),
    "midway.bf16_gains": ("updates-rounded-away", WARNS, 5, "the updates of norm.weight at"),
    "midway.bf16_gains_in_warm_up": ("updates-rounded-away", FAILS, 6, "norm.weight"),
    "midway.fp16_weights": ("updates-rounded-away", WARNS, 5, "float16"),
}
SOUND = {
    "sound": "accumulation gan gan_that_freezes_its_critic two_optimizers_one_clipped shared_trunk lbfgs reptile "
    "adversarial_examples unfrozen_teacher bad_batches_dropped warm_up_passes norm_logged_after_step rewards_that_tie "
    "skipped_steps fused_skipped_steps limit_times_scale scaler_disabled checkpointed",
    "by_hand": "cleared_by_hand sam pcgrad gradient_measured per_sample_clipping gradient_penalty gradients_assigned "
    "head_held_back master_weights optimizer_in_backward",
    "paces": "cosine_per_epoch cosine_per_update warm_cosine_per_update linear_in_epochs start_of_a_long_schedule "
    "plateau_per_epoch restarts cycles cosine_each_epoch slow_decay_per_batch sized_and_stepped_in_micro_batches "
    "one_short one_for_each only_the_critic warm_up_by_hand two_phases full_batches fractional_epochs lr_finder "
    "fast_forwarded own_per_update own_converting own_warm_up own_warm_up_of_five_epochs",
    "missteps": "epoch_tail_carried_over",
    "midway": "frozen_and_rebuilt rebuilt gradual_freezing unfrozen_and_added tasks_in_turn layer_drop "
    "bf16_large_steps bf16_warm_up bf16_other_optimizer autocast annealed_and_frozen grown_and_added "
    "fp32_average bf16_reference bf16_copy heads_in_turn teacher_in_a_list list_given_to_the_optimizer "
    "bias_that_cancels",
}
LOOK_ALIKES = [f"{module}.{name}" for module, names in SOUND.items() for name in names.split()]
CASES = [*FAULTS, *WEIGHTS, *LOOK_ALIKES]


@pytest.fixture(scope="module")
def verdict_of(tmp_path_factory):
    _, events = probed(tmp_path_factory.mktemp("loops"), "-B", LOOPS / "run.py", *CASES)
    assert not failures(events)

    def judge_case(case, checks=None, **options):
        rank = CASES.index(case)
        own = [dataclasses.replace(each, rank=None) for each in events if each.rank == rank]
        return judge(own, checks, **({"steps": 24} if case.startswith("paces") else {}) | options)

    return judge_case


def reported(verdict, *checks):
    found = [each for each in (*verdict.findings, *verdict.warnings) if each.check in checks]
    return sorted(found, key=lambda each: each.step)


@pytest.mark.parametrize("case", [*FAULTS, *WEIGHTS])
def test_a_fault_is_named_in_time_and_one_key_allows_it(verdict_of, case):
    check, (code, how, latest, words) = ("loop", FAULTS[case]) if case in FAULTS else ("weights", WEIGHTS[case])
    verdict = verdict_of(case)
    first, *others = reported(verdict, check)
    assert (first.code, FAILS if first in verdict.findings else WARNS) == (code, how), first.message
    assert first.step <= latest and words in first.message and first.cause.where
    # What never moved in a whole run still fails at its end.
    assert {each.code for each in others} <= {"never-moved"}
    assert not reported(verdict_of(case, {check: {"allow": code}}), check)


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_passes_in_silence(verdict_of, case):
    checks = ["loop"] if case == "midway.bf16_other_optimizer" else ["loop", "weights"]
    verdict = verdict_of(case)
    assert not [each.message for each in reported(verdict, *checks)]
    assert "updates-rounded-away" not in [each.code for each in reported(verdict, "weights")]
    assert report(verdict, "loop").status == "passed"


@pytest.mark.parametrize(
    ("case", "part", "code"),
    [
        ("missteps.micro_batches_wiped", "backward", "model.zero_grad(set_to_none=False)"),
        ("missteps.step_without_scaler", "precision", "optimizer.step()"),
        ("missteps.clip_before_backward", "backward", "max_norm=0.1"),
        ("missteps.generator_loss_trains_critic", "backward", "gan.g_loss().backward()"),
        ("paces.cosine_per_batch", "schedule", "scheduler.step("),
        ("paces.optimizer_replaced", "schedule", "scheduler = cosine("),
        ("midway.recalibrated", "optimizer", "model.norm.weight ="),
        ("midway.left_out", "optimizer", "torch.optim.Adam(model[1:]"),
    ],
)
def test_a_cause_gives_the_part_and_the_users_line(verdict_of, case, part, code):
    cause = reported(verdict_of(case), "loop", "weights")[0].cause
    file, line = cause.source.rsplit(":", 1)
    assert cause.part == part and code in (LOOPS / Path(file).name).read_text().splitlines()[int(line) - 1]


def test_a_warm_up_may_outlast_a_run_that_is_cut_short_or_resumed(verdict_of):
    for case in ("paces.warm_up_too_long", "paces.own_warm_up_too_long"):
        assert not reported(verdict_of(case, steps=1000, exit_after=24, ending="bounded"), "loop")
        assert not reported(verdict_of(case, is_resumed=True), "loop")


def test_the_note_says_what_was_examined_and_what_could_not_be(verdict_of):
    def note(case, check="loop"):
        return report(verdict_of(case), check).note

    assert note("sound.skipped_steps") == (
        "examined the gradients of 6 optimizer steps, clipping, loss scaling and CosineAnnealingLR"
    )
    assert note("by_hand.optimizer_in_backward").endswith("the optimizer steps inside the backward pass")
    assert note("midway.gradual_freezing", "weights").startswith("body.weight, body.bias stopped training")
