import random

import pytest

from farm.events.probe import OpposedOptimizers, Parameters
from farm.model.context import Baseline
from farm.readers.log import LogReader
from tests.helpers.judging import falling, findings, judge, report, steps

NAMES = [
    "d_loss g_loss", "Loss_D Loss_G", "errD errG", "lossD lossG", "critic_loss gen_loss", "train/discloss train/aeloss",
    "Loss/D/loss Loss/G/loss", "discriminator_loss generator_loss",
]  # fmt: skip


def level(value, count=60, seed=0):
    chance = random.Random(seed)
    return [value + chance.gauss(0, 0.05) for _ in range(count)]


def gan(d, g=None, **others):
    return steps(d_loss=d, g_loss=g or level(0.7, len(d), seed=1), **others)


def codes(found):
    return [each.code for each in found]


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("separator", [": ", " "])
def test_a_gan_is_recognised_by_its_losses(names, separator):
    d, g = names.replace("Loss/D/loss Loss/G/loss", "D_loss G_loss" if separator == " " else "D/loss G/loss").split()
    rows = enumerate(zip(level(1.3), level(0.7, seed=1), strict=True), 1)
    log = "".join(f"step {step} {d}{separator}{x:.4f} {g}{separator}{y:.4f}\n" for step, (x, y) in rows).encode()
    verdict = judge(LogReader().feed(log))
    assert (verdict.status, verdict.warnings) == ("passed", []) and "GAN, since" in report(verdict, "loss_drop").note
    assert findings(judge(LogReader().feed(log), profile="supervised"), "loss_drop")


def test_a_discriminator_may_lose_ground_and_a_critic_may_drift():
    assert judge(gan([0.3] * 3 + level(1.3))).status == "passed"
    assert judge(gan([-step / 10 for step in range(60)], [step / 8 for step in range(60)])).status == "passed"


@pytest.mark.parametrize(
    ("d", "g", "code"),
    [
        (level(1.3), [1.3**step for step in range(60)], "diverged"),
        ([-(1.1**step) for step in range(60)], None, "diverged"),
        (level(1.3, 30) + [50] * 30, None, "diverged"),
        (level(1.3, 30) + [0] * 30, None, "dead-loss"),
        (level(1.3), level(0.7, 30) + [1e-6] * 30, "dead-loss"),
        ([1.3863] * 60, [0.6931] * 60, "dead-loss"),
    ],
)
def test_a_gan_that_diverges_or_dies_fails(d, g, code):
    assert codes(judge(gan(d, g)).findings) == [code]


def test_a_discriminator_that_is_far_ahead_is_a_warning():
    verdict = judge(gan(level(1.3, 30) + [0.004, 0.008] * 15))
    assert (verdict.status, codes(verdict.warnings)) == ("passed", ["dead-loss"])


def test_a_reconstruction_loss_must_still_fall():
    late_start = [0] * 30 + level(1, 30)
    assert judge(gan(late_start, rec_loss=falling(60, 0.05))).status == "passed"
    assert judge(gan(late_start, rec_loss=level(2))).findings[0].series == "rec_loss"


def test_look_alikes_must_lower_their_loss():
    assert findings(judge(steps(loss=level(2), adv_loss=level(1))), "loss_drop")
    assert findings(judge(steps(loss=level(2), d_loss=level(1))), "loss_drop")
    one_optimizer = Parameters(update=1, optimizers=1)
    assert findings(judge([one_optimizer, *steps(loss=level(2), disc_loss=level(1), gen_loss=level(1))]), "loss_drop")


def test_opposed_optimizers_alone_make_a_level_loss_a_warning():
    verdict = judge([OpposedOptimizers(), *steps(loss=level(1.3), source="probe")])
    assert (verdict.status, codes(verdict.warnings)) == ("passed", ["no-drop"])


def test_the_baseline_still_guards_a_gan():
    history = Baseline.of([judge(gan(level(1.3))).trace] * 3)
    assert judge(gan(level(1.3)), baseline=history).status == "passed"
    assert findings(judge(gan(level(1.6)), baseline=history), "baseline")
    assert findings(judge(gan(level(1.0)), baseline=history), "baseline")


def test_losses_that_are_named_in_two_words_are_a_gan():
    pairs = enumerate(zip(level(0.7), level(0.8, seed=1), strict=True))
    log = "".join(f"[Epoch 0/200] [Batch {n}/938] [D loss: {d:.4f}] [G loss: {g:.4f}]\n" for n, (d, g) in pairs)
    verdict = judge(LogReader().feed(log.encode()))
    assert verdict.status == "passed" and len([name for name in verdict.trace.curves if "loss" in name]) == 2
