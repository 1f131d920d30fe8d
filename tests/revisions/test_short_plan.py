import pytest

from farm.revisions.short_plan import first_steps
from farm.suite.loader import load_plan
from farm.util.errors import InputError

SUITE = """
    jobs:
      - name: gpt
        stages:
          - {kind: command, name: prepare, run: x}
          - kind: train
            run: x
            checkpoint: final.pt
            series: {eval_loss: val, step: it}
            checks: {grad_sync: {every: 4}, baseline: {metrics: {val: lower}}}
          - {kind: convert, run: x}
          - {kind: train, name: finetune, run: x}
      - {name: lint, stages: [{kind: command, run: x}]}
"""


def test_only_the_start_of_training_and_what_it_needs_are_kept(write):
    plan = first_steps(load_plan(write("s.yaml", SUITE)), 8)
    [(prepare, train)] = [job.stages for job in plan.jobs]
    assert (prepare.info.exit_after, train.info.exit_after, train.info.checkpoint) == (None, 8, None)
    assert train.info.series == {"step": "it"} and train.checks["baseline"]
    assert train.checks["grad_sync"] is train.checks["loss_drop"] is False and "finite" not in train.checks
    assert plan.warnings[0].endswith("these did not run: gpt / convert, gpt / finetune, lint / command")


def test_a_suite_that_trains_nothing_is_refused(write):
    with pytest.raises(InputError, match="there is no train stage"):
        first_steps(load_plan(write("s.yaml", SUITE), select=["lint"]), 8)
