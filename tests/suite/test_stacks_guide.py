"""The guide's suites load, and the lines that its trainers print are read as it says."""

import pprint

import pytest

from farm.api import check
from farm.suite.loader import load_plan
from tests.helpers.guide import GUIDE, SUITES
from tests.helpers.judging import falling


@pytest.mark.parametrize("name", ["megatron", "torchtitan", "verl", "skyrl", "lerobot", "pipeline"])
def test_each_suite_loads_and_checks_a_checkpoint_and_a_resume(name, write):
    plan = load_plan(write("farm.yaml", SUITES[name]))
    train, resume = plan.jobs[0].stages[:2]
    assert not plan.warnings and train.info.checkpoint and resume.resumes == "train"
    assert 2 * resume.info.from_step == resume.info.steps == train.info.steps
    assert "- **Run**" in GUIDE.read_text().partition(SUITES[name])[2].partition("\n## ")[0]


def megatron(step, loss):
    return (
        f" [2026-01-02 03:04:05.123456] iteration {step:8d}/      40 | consumed samples: {16 * step:12d} |"
        f" elapsed time per iteration (ms): 52.1 | learning rate: 3.000000E-04 | global batch size:    16 |"
        f" lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: {loss / 2:.3f} | number of skipped iterations:   0 |"
        f" number of nan iterations:   0 |"
    )


def skyrl(step, loss):
    values = {"loss/avg_raw_advantages": 0.01, "policy/final_loss": loss - 2, "policy/grad_norm": loss / 2}
    values |= {"reward/avg_pass_at_5": 1.0, "reward/avg_raw_reward": 1 / loss}
    record = pprint.pformat({name: f"{value:.4f}" for name, value in values.items()} | {"trainer/global_step": step})
    lines = f"2026-01-02 03:04:05.123 | INFO     | skyrl.train.utils.tracking:log:189 - Step {step}: \n{record}"
    return "\n".join(f"\x1b[36m(skyrl_entrypoint pid=42)\x1b[0m {line}" for line in lines.splitlines())


@pytest.mark.parametrize(("lines", "loss"), [(megatron, "lm loss"), (skyrl, "policy/final_loss")])
def test_the_logs_of_the_trainers_that_need_a_gpu(lines, loss, write):
    series = load_plan(write("farm.yaml", SUITES[lines.__name__])).jobs[0].stages[0].info.series
    for values, status in ((falling(), "passed"), ([*falling()[:-1], float("nan")], "regressed")):
        log = write("train.log", "".join(lines(step, each) + "\n" for step, each in enumerate(values, 1)))
        (stage,) = check(log, steps=40, series=series).jobs[0].stages
        assert (stage.status, stage.last_step, stage.series["loss"]) == (status, 40, loss)
