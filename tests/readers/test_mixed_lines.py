"""Logs that print their settings, two counts of steps, or an evaluation that only its epoch's name gives away."""

import pytest

from farm.series.names import Kind, classify
from tests.helpers.judging import judge
from tests.readers.test_log import read, steps_and_losses

TRAINING = "".join(f"Loss: {3 - line / 10:.1f} LR: 0.01\n" for line in range(6))


def test_printed_switches_and_lengths_are_not_results():
    settings = "  share_loss: False\n  do_eval=True\n  loss_smooth_samples: 4000\n  lr: 0.5\n"
    verdict = judge(read(settings + TRAINING))
    assert (verdict.series, verdict.last_step) == ({"loss": "Loss", "lr": "LR"}, 6)
    assert not verdict.trace.curves.keys() & {"share_loss", "do_eval", "lr"}


@pytest.mark.parametrize("name", ["train_loss_step", "train_loss_epoch", "loss_per_100_steps", "Loss/train_steps"])
def test_a_loss_may_name_what_it_is_averaged_over(name):
    assert classify(name)[0] is Kind.LOSS


@pytest.mark.parametrize("word", ["Eval", "Test", "valid"])
def test_an_evaluations_epoch_marks_its_whole_line(word):
    verdict = judge(read(TRAINING + f"12:00:01 | INFO | {word} Epoch: 1 Loss: 9.5 recall@5: 0.25\n"))
    assert verdict.trace.curves["Loss"].values[-1] == 2.5
    assert verdict.trace.curves["eval/Loss"].values == [9.5]
    assert verdict.trace.curves["eval/recall@5"].values == [0.25]


def test_batches_of_an_epoch_are_steps():
    line = "| epoch {:3} | {:4}/{:4} batches | loss 2.{}\n"
    text = "".join(line.format(epoch, batch, 25, epoch) for epoch in (1, 2) for batch in (10, 20))
    assert [step for step, _ in steps_and_losses(text)] == [10, 20, 35, 45]


def micro_batches(evaluation):
    lines = [f"iter {batch} step {batch // 4} | loss: {3 - batch / 100}\n" for batch in range(1, 17)]
    return "".join([*lines[:8], evaluation.format(8, 2), *lines[8:], evaluation.format(16, 4)])


@pytest.mark.parametrize("evaluation", ["iter {0}: val loss 2.9\n", "step {1}: val loss 2.9\n"])
def test_an_evaluation_is_placed_by_the_count_that_training_goes_by(evaluation):
    verdict = judge(read(micro_batches(evaluation)))
    assert (verdict.last_step, verdict.trace.curves["val loss"].steps) == (4, [2, 4])
