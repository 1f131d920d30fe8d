import random
from statistics import fmean

import pytest

from farm.events.probe import RlTrainer
from farm.model.context import Baseline
from farm.readers.log import LogReader
from tests.helpers.judging import falling, findings, judge, report, steps

RISING = [1 - value / 5 for value in falling(noise=0.1)]
RL_NAMES = {
    "reward entropy": "reward",
    "rewards/format/mean reward reward_std completions/mean_length rewards/accuracy_reward/mean": "reward",
    "rollout/ep_len_mean rollout/ep_rew_mean": "rollout/ep_rew_mean",
    "charts/episodic_return": "charts/episodic_return",
    "timing_s/reward actor/pg_loss critic/score/max critic/score/mean": "critic/score/mean",
    "env_runners/episode_return_min env_runners/episode_return_mean": "env_runners/episode_return_mean",
    "objective/kl objective/non_score_reward objective/rlhf_reward": "objective/rlhf_reward",
    "episode avg_return": "avg_return",
    "policy_loss value_loss score": "score",
    "episode epsilon score": "score",
}
SUPERVISED_NAMES = [
    "reward",
    "reward cross_entropy",
    "entropy rewards/chosen rewards/rejected rewards/margins",
    "kl rewards/chosen rewards/rejected",
    "mean_reward accuracy margin",
    "reward entropy mean_token_accuracy",
    "policy_loss value_loss",
    "eval/episode_reward",
    "score",
    "epsilon score",
    "kl score",
]


def logging(names):
    return steps(loss=[2, 2.1] * 20, **dict.fromkeys(names.split(), RISING))


def codes(found):
    return [each.code for each in found]


@pytest.mark.parametrize("names", RL_NAMES)
def test_an_rl_run_is_recognised_unless_the_suite_says_otherwise(names):
    verdict = judge(logging(names))
    assert (verdict.status, verdict.series["reward"]) == ("passed", RL_NAMES[names])
    assert report(verdict, "reward").status == "passed" and "RL run, since" in report(verdict, "loss_drop").note
    assert findings(judge(logging(names), profile="supervised"), "loss_drop")


@pytest.mark.parametrize("names", SUPERVISED_NAMES)
def test_a_supervised_run_that_logs_rewards_must_lower_its_loss(names):
    verdict = judge(logging(names))
    assert codes(verdict.findings) == ["no-drop"] and "reward" not in [each.name for each in verdict.checks]


def test_a_loss_that_swings_around_zero_beside_a_reward_is_a_policy_gradient():
    assert judge(steps(loss=[0.1, -0.1] * 20, reward=RISING)).status == "passed"


def test_the_suite_can_name_the_reward():
    assert judge(steps(points=RISING), series={"reward": "points"}).status == "passed"
    assert codes(judge(steps(points=RISING[::-1]), series={"reward": "points"}).findings) == ["fell"]


def episodes(means, seed):
    chance = random.Random(seed)
    return [8 + chance.expovariate(1 / (mean - 8)) for mean in means]


def moving_mean(values):
    return [fmean(values[max(0, end - 100) : end]) for end in range(40, len(values) + 1, 40)]


def fails(rewards, name="episodic_return"):
    return judge(steps(**{name: rewards})).status == "regressed"


@pytest.mark.parametrize("count", [8, 30, 400])
def test_a_flat_and_noisy_reward_passes(count):
    for seed in range(100):
        chance = random.Random(seed)
        assert not fails(episodes([22] * count, seed))
        assert not fails(moving_mean(episodes([22] * 40 * min(count, 30), seed)), "ep_rew_mean")
        assert not fails([chance.gauss(0, 1) for _ in range(count)])


@pytest.mark.parametrize("shift", [0, -30])
def test_a_reward_that_clearly_gets_worse_fails(shift):
    for seed in range(20):
        rewards = [value + shift for value in episodes([9 + 16 * 0.985**index for index in range(400)], seed)]
        assert fails(rewards) and fails(moving_mean(rewards), "ep_rew_mean")


def test_falls_that_healthy_runs_have_too_are_warnings():
    slight = judge(steps(episodic_return=[100 - step / 4 for step in range(40)]))
    exploring = judge(steps(episodic_return=RISING[::-1], epsilon=falling()))
    collapsed = judge(steps(episodic_return=[*range(20, 200, 2), *[25] * 10]))
    assert not slight.findings + exploring.findings + collapsed.findings
    assert codes(slight.warnings + exploring.warnings + collapsed.warnings) == ["fell", "fell", "collapsed"]


def test_the_baseline_guards_a_recognised_reward():
    history = Baseline.of([judge(steps(episodic_return=RISING)).trace] * 3)
    assert judge(steps(episodic_return=RISING), baseline=history).status == "passed"
    assert findings(judge(steps(episodic_return=[each / 2 for each in RISING]), baseline=history), "baseline")


def test_rewards_may_tie_before_the_first_line_but_not_for_ever():
    def run(norms):
        probe = steps(grad_norm=norms, loss=[0] * 10, source="probe")
        return judge([RlTrainer(name="GRPOTrainer"), *probe, *steps(10, reward=[0.5])])

    assert run([0] * 9 + [1]).status == "passed"
    assert codes(run([0] * 10).findings) == ["zero-norm"]


def test_an_rl_run_with_no_reward_says_so():
    assert codes(judge(steps(loss=[1, 2] * 9, approx_kl=[0.1] * 18)).warnings) == ["no-reward"]


TABLE = """\
---------------------------------
| rollout/           |          |
|    ep_rew_mean     | {reward:<8} |
| time/              |          |
|    total_timesteps | {step:<8} |
| train/             |          |
|    loss            | 10.9     |
---------------------------------
"""


@pytest.mark.parametrize("template", [TABLE, "global_step={step}, episodic_return=[{reward}]\nSPS: 900\n"])
def test_the_logs_of_sb3_and_cleanrl_are_read(template):
    rewards = [26.6, 21.7, 16.4, 12.6, 10.3, 9.73, 9.41, 9.13]
    settings = "------------\n| lr    | 0.1 |\n| steps | 99999 |\n------------\n"
    log = settings + "".join(template.format(step=512 * n, reward=reward) for n, reward in enumerate(rewards, 1))
    verdict = judge(LogReader().feed(log.encode()))
    assert verdict.trace.curves[verdict.series["reward"]].values == rewards
    assert (verdict.last_step, codes(verdict.findings)) == (4096, ["fell"])


def test_a_mean_reward_is_read_where_a_space_follows_its_name():
    log = "".join(f"step {step} loss 0.5 ep_rew_mean {100 - step}\n" for step in range(1, 80))
    assert codes(judge(LogReader().feed(log.encode())).findings) == ["fell"]
