"""A resume is aligned by optimizer update, whatever the script prints or calls its checkpoints."""

from dataclasses import replace

import pytest

from farm.events import Metrics
from tests.helpers.judging import findings, report, said
from tests.helpers.resuming import Script

FROM_ZERO = Script(printed=lambda update: update - 1)
SPARSE_FROM_ZERO = Script(printed=lambda update: update - 1 if update % 5 == 1 else None)
BY_EPOCH = Script(label=lambda update: [update // 20 - 1])
MICRO_BATCHES = Script(
    accumulation=2,
    label=lambda update: [2 * update],
    printed=lambda update: None if update % 20 else update,
    numbered=False,
)
UNLABELLED = Script(label=lambda update: [])
ENVIRONMENT_STEPS = replace(UNLABELLED, printed=lambda update: None if update % 5 else update * 100)
HEALTHY = {
    "counts from 1": (Script(), 20),
    "no from_step": (Script(), None),
    "counts from 0, by its checkpoint": (FROM_ZERO, 20),
    "counts from 0, by its log": (FROM_ZERO, 19),
    "sparse, by its checkpoint": (SPARSE_FROM_ZERO, 20),
    "sparse, by its log": (SPARSE_FROM_ZERO, 19),
    "named by epoch": (BY_EPOCH, 0),
    "named by epoch, given in updates": (BY_EPOCH, 20),
    "named by micro-batch": (MICRO_BATCHES, 40),
    "named by a number that every save also holds": (replace(MICRO_BATCHES, label=lambda n: [40, 2 * n]), 40),
    "prints micro-batches": (replace(UNLABELLED, printed=lambda update: 4 * update), 80),
    "environment steps": (ENVIRONMENT_STEPS, 2000),
    "the first of unnamed checkpoints": (UNLABELLED, 1),
    "prints nothing": (Script(printed=lambda update: None), 20),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_resume_is_compared_and_passes(name):
    script, from_step = HEALTHY[name]
    verdict = script.resume(from_step)
    assert (verdict.findings, verdict.warnings, verdict.trace.facts["resume"]) == ([], [], {"exact": True})


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"state": {"weights": 1000}, "loss_factor": 3}, "not restored: the weights"),
        ({"state": {"weights": 7}, "loss_factor": 3}, "not restored: the weights"),
        ({"state": {"optimizer": {}}}, "not restored: the optimizer (its state is empty)"),
        ({"lr": lambda update: 0.02}, "not restored: the scheduler"),
        ({"lr": lambda update: 0.01, "seed": 1}, "the scheduler was not restored"),
    ],
)
def test_lost_state_is_named_however_the_script_counts(name, fault, cause):
    script, from_step = HEALTHY[name]
    assert cause in said(script.resume(from_step, **fault), "resume")


@pytest.mark.parametrize("name", HEALTHY)
def test_starting_over_fails(name):
    script, from_step = HEALTHY[name]
    assert [each.code for each in findings(script.resume(from_step, loads=0), "resume")] == ["wrong-start"]


@pytest.mark.parametrize(
    ("script", "from_step"),
    [
        (Script(), 40),
        (Script(accumulation=2), 40),
        (replace(UNLABELLED, accumulation=2), 40),
        (Script(saves=(20,)), 60),
        (Script(saves=tuple(range(1, 61))), 21),
        (FROM_ZERO, 39),
        (BY_EPOCH, 1),
        (MICRO_BATCHES, 80),
        (ENVIRONMENT_STEPS, 4000),
    ],
)
def test_an_older_checkpoint_than_from_step_says_fails(script, from_step):
    message = said(script.resume(from_step), "resume")
    assert f"after update 20; expected the checkpoint of step {from_step}" in message


@pytest.mark.parametrize("script", [Script(), FROM_ZERO])
@pytest.mark.parametrize(("slip", "word"), [(1, "skips"), (-1, "repeats"), (-5, "repeats")])
def test_skipped_and_repeated_steps_are_not_excused_as_other_batches(script, slip, word):
    verdict = script.resume(20, seed=1, updates=60 - slip, printed=lambda update: script.printed(update) + slip)
    assert word in said(verdict, "resume")


@pytest.mark.parametrize(("slip", "word"), [(1, "skips 1 step"), (-1, "repeats 1 step")])
def test_a_sparse_log_hides_no_slip(slip, word):
    def printing(slip):
        return lambda update: None if (update + slip) % 10 else update + slip

    verdict = Script(printed=printing(0), lr=lambda update: 0.01).resume(
        20, seed=1, updates=60 - slip, printed=printing(slip)
    )
    assert word in said(verdict, "resume")


@pytest.mark.parametrize("probe", [True, False])
def test_the_printed_step_may_begin_again(probe):
    script = Script(probe=probe)
    verdict = script.resume(20, printed=lambda update: update - 20)
    assert (verdict.findings, verdict.warnings, verdict.trace.facts["resume"]) == ([], [], {"exact": True})
    assert findings(script.resume(40, printed=lambda update: update - 20), "resume")
    assert findings(script.resume(20, printed=lambda update: update - 20, loss_factor=1.01), "resume")


def test_a_lost_step_that_trains_the_whole_length_again_fails():
    verdict = Script(lr=lambda update: 0.01).resume(20, printed=lambda update: update - 20, updates=80)
    assert "repeats 20 steps" in said(verdict, "resume")


@pytest.mark.parametrize("probe", [True, False])
@pytest.mark.parametrize("from_step", [19, 20])
@pytest.mark.parametrize("script", [FROM_ZERO, SPARSE_FROM_ZERO])
def test_an_evaluation_line_may_come_first(script, from_step, probe):
    line = Metrics(step=20, values={"train loss": 1.7, "val loss": 1.8})
    verdict = replace(script, probe=probe).resume(from_step, first_lines=[line])
    assert (verdict.findings, verdict.series["loss"]) == ([], "loss") and report(verdict, "resume").judged > 5


def test_a_running_mean_that_begins_again_is_not_a_difference():
    lines = [Metrics(step=21, values={"loss": 9.0})]
    assert Script().resume(20, first_lines=lines).status == "passed"


def test_the_probe_decides_if_the_runs_print_at_other_steps():
    script = Script(printed=lambda update: None if update % 8 else update)
    moved = {"printed": lambda update: None if (update - 20) % 8 else update}
    assert script.resume(20, **moved).status == "passed"
    assert "probe/loss" in said(script.resume(20, loss_factor=1.01, **moved), "resume")


def test_an_agent_that_lost_its_weights_fails_though_values_are_not_compared():
    rl = {"stage": {"profile": "rl"}, "seed": 1}
    assert not findings(ENVIRONMENT_STEPS.resume(2000, **rl), "resume")
    verdict = ENVIRONMENT_STEPS.resume(2000, state={"weights": 7, "magnitude": 48.0}, **rl)
    assert "not restored: the weights" in said(verdict, "resume")


def test_steps_counts_from_the_start_of_training_though_the_printed_step_begins_again():
    again = {"printed": lambda update: update - 20, "stage": {"steps": 60}}
    assert Script().resume(20, **again).status == "passed"
    assert findings(Script().resume(20, updates=50, **again), "progress")
