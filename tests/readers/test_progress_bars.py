"""Steps come from a bar's or a bracket's own count, however often it happens to be drawn."""

import io
import math
import random
import sys

import pytest
from tqdm import tqdm

from farm.model.context import Baseline
from tests.helpers.judging import judge, report, said, steps
from tests.readers.test_log import read, steps_and_losses

KERAS = {
    "keras 3": "\x1b[1m{n:2}/{total}\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m━━━━━━\x1b[0m \x1b[1m0s\x1b[0m 6ms/step",
    "keras 2": "{n:2}/{total} [=====>..............] - ETA: 0s",
    "verbose=2": "{n}/{total} - 1s - 8ms/step",
    "unknown": "{n:7}/Unknown \x1b[1m0s\x1b[0m 6ms/step",
}


def keras_bar(losses, style="keras 3", seed=0, last=""):
    chance, total, text = random.Random(seed), len(losses), ""
    for n in range(1, total + 1):
        if style != "verbose=2" and (n == 1 or chance.random() < 0.2):
            text += "\b\b\r" + KERAS[style].format(n=n, total=total) + f" - loss: {sum(losses[:n]) / n:.4f}"
    end = KERAS["keras 3" if style == "unknown" else style].format(n=total, total=total)
    return f"{text}\b\b\r{end} - loss: {sum(losses) / total:.4f}{last}\n"


def fit(style="keras 3", seed=0, first=1, validate=True, loss=lambda step: 3 / (1 + step / 20) + math.sin(step) / 9):
    text = ""
    for epoch in range(first, 7):
        losses = [loss(32 * (epoch - 1) + n) for n in range(32)]
        last = f" - val_loss: {1 / epoch:.4f}" * validate
        text += f"Epoch {epoch}/6\n" + keras_bar(losses, style, 10 * seed + epoch, last)
    return text


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("style", KERAS)
def test_keras_ends_at_its_number_of_updates_whatever_was_redrawn(style, validate):
    evaluate, predict = keras_bar([0.5] * 32, style), "\r50/50 ━━━━━━━━━━ 0s 2ms/step\n"
    verdicts = [judge(read(fit(style, seed, validate=validate) + evaluate + predict), steps=192) for seed in range(8)]
    assert {(each.status, each.last_step, each.series["loss"]) for each in verdicts} == {("passed", 192, "loss")}
    curves = verdicts[0].trace.curves
    assert curves["loss"].steps[-6:] == [32, 64, 96, 128, 160, 192]
    assert all(each.trace.curves["loss"] == curves["loss"] for each in verdicts)
    assert (curves["eval/loss"].steps, curves["eval/loss"].values) == ([192], [0.5])
    assert not validate or curves["val_loss"].steps == curves["loss"].steps[-6:]


def test_a_baseline_of_keras_runs_passes_other_redraws_and_fails_a_worse_loss():
    baseline = Baseline(recent=[judge(read(fit(seed=seed))).trace for seed in range(3)])
    for seed in range(3, 30):
        verdict = judge(read(fit(seed=seed)), baseline=baseline)
        assert (verdict.status, report(verdict, "baseline").status) == ("passed", "passed")
    worse = fit(loss=lambda step: 3.3 / (1 + step / 20) + math.sin(step) / 9)
    assert "above" in said(judge(read(worse), baseline=baseline), "baseline")


def test_keras_shows_a_nan_before_its_epoch_ends():
    finding = judge(read(fit(loss=lambda step: math.nan if step >= 64 else 1 / (1 + step)))).findings[0]
    assert (finding.check, finding.step) == ("finite", 65)


@pytest.mark.parametrize("style", KERAS)
def test_keras_resumes_at_its_initial_epoch(style):
    original = judge(read(fit(style))).trace
    resumed = judge(read(fit(style, 1, first=4), from_step=96), kind="resume", from_step=96, original=original)
    assert (resumed.status, resumed.last_step) == ("passed", 192)
    again = judge(read(fit(style, 1), from_step=96), kind="resume", from_step=96, original=original)
    assert said(again, "resume")


@pytest.mark.parametrize("last", ["", " - val_loss: 0.3"])
def test_one_epoch_has_no_heading(last):
    evaluate = keras_bar([0.5] * 8)
    falling = keras_bar([3 / (1 + step / 20) for step in range(200)], last=last)
    for text, last_step in ((falling + evaluate, 200), (evaluate + falling, 200), ((falling + evaluate) * 4, 800)):
        assert judge(read(text)).last_step == last_step
    assert report(judge(read(falling)), "loss_drop").status == "passed"
    assert "running loss" in said(judge(read(keras_bar([2.0] * 200, last=last))), "loss_drop")


def torchvision(epochs, batches=(0, 5, 10, 14)):
    line = "Epoch: [{}]  [{:2}/15]  eta: 0:00:01  lr: 0.02  loss: {:.4f} (0.9000)  time: 0.1\n"
    return "".join(line.format(epoch, n, 9 / (1 + 15 * epoch + n)) for epoch in epochs for n in batches)


def test_torchvision_counts_finished_batches():
    whole = judge(read(torchvision(range(4))), steps=60)
    assert (whole.status, whole.trace.loss.steps[:5], whole.last_step) == ("passed", [1, 6, 11, 15, 16], 60)
    resume = {"kind": "resume", "from_step": 30, "original": whole.trace}
    assert judge(read(torchvision((2, 3)), from_step=30), **resume).status == "passed"
    for first in (0, 1, 3):
        assert said(judge(read(torchvision(range(first, 4)), from_step=30), **resume), "resume")


def test_epochs_that_stop_short_are_not_counted_whole():
    assert judge(read(torchvision(range(4), batches=(0, 2, 4)))).last_step == 20


def test_a_nan_that_only_the_average_shows():
    assert said(judge(read("Epoch: [0]  [ 5/15]  loss: 0.5 (nan)\n")), "finite")


@pytest.mark.parametrize("prefix", ["", "2026-01-05 02:10:11,123 - train - INFO - "])
def test_timm_keeps_its_test_lines_apart(prefix):
    lines = []
    for epoch in range(3):
        lines += [f"Train: {epoch} [{n:4}/20 ( 30%)]  Loss: {3 - epoch}.{99 - n} (2.30)  LR: 1e-02" for n in (0, 10)]
        for name in ("Test", "Test (EMA)"):
            lines += [f"{name}: [{n:4}/1]  Time: 0.1 (0.1)  Loss: 7.0 ( 8.{n})  Acc@1: 9.0 (8{n}.0)" for n in (0, 1)]
    curves = judge(read("".join(f"{prefix}{line}\n" for line in lines))).trace.curves
    assert curves["Loss"].steps == [1, 11, 21, 31, 41, 51]
    assert (curves["eval/Loss"].steps, curves["eval/Loss"].values) == ([20, 40, 60], [8.1] * 3)
    assert curves["eval/Acc@1"].values == curves["eval/Acc@1 ema"].values == [81] * 3


def test_lightnings_rich_bar_and_its_wrapped_values():
    bar = "Epoch 3/3  ━━━━━━━━━━━━━━━━ 40/40 0:00:00 • 0:00:00 408.53it/s v_num: 0.000\n"
    verdict = judge(read(bar + " " * 63 + "train_loss: 0.082\n" + " " * 63 + "val_loss: 0.099  \n"))
    assert (verdict.last_step, verdict.trace.loss.steps, verdict.trace.curves["val_loss"].steps) == (160, [160], [160])


@pytest.mark.parametrize("detail", ["", " key_norm=1"])
def test_every_loss_line_under_a_heading_gets_its_epochs_offset(detail):
    lines = [f"step {step:,} loss 1.5{detail}\n" for step in (500, 1000)]
    text = "".join(f"Epoch {epoch}/3\n" + "".join(lines) for epoch in (1, 2, 3))
    assert [step for step, _ in steps_and_losses(text)] == [500, 1000, 1500, 2000, 2500, 3000]


def test_a_resumed_run_whose_steps_restart_each_epoch():
    text = "".join(f"Epoch [{epoch}/4], Step [{step}/100], Loss: 1.5\n" for epoch in (3, 4) for step in (50, 100))
    assert [step for step, _ in steps_and_losses(text, "Loss", from_step=200)] == [250, 300, 350, 400]


def tqdm_log(monkeypatch, seconds, leave, loop, epochs=range(3), initial=0):
    """Real bars of 20 steps, on a clock that each step moves by a random time up to `seconds`."""
    now, chance, file = [0.0], random.Random(0), io.StringIO()
    monkeypatch.setattr(sys.modules["tqdm.std"], "time", lambda: now[0])
    for epoch in epochs:
        batches, initial = range(initial, 20), 0
        with tqdm(batches, f"Epoch {epoch}", total=20, initial=batches.start, file=file, leave=leave) as bar:
            for index in bar if loop == "iterate" else batches:
                now[0] += chance.uniform(0, seconds)
                if loop == "update first":
                    bar.update()
                bar.set_postfix(loss=100 - 20 * epoch - index)
                if loop == "update last":
                    bar.update()
    return file.getvalue()


@pytest.mark.parametrize("loop", ["iterate", "update first", "update last"])
@pytest.mark.parametrize("leave", [True, False])
@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.3, 50])
def test_tqdm_gives_each_step_its_loss_at_any_speed(monkeypatch, seconds, leave, loop):
    expected = [(step, 101 - step) for step in range(1, 61)]
    assert steps_and_losses(tqdm_log(monkeypatch, seconds, leave, loop)) == expected
    assert steps_and_losses(tqdm_log(monkeypatch, seconds, leave, loop, [2]), from_step=40) == expected[40:]


@pytest.mark.parametrize("loop", ["iterate", "update first", "update last"])
@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.3, 50])
@pytest.mark.parametrize("epochs, done", [([0], 10), ([1, 2], 30), ([0], 9)])
def test_a_bar_that_opens_part_way_goes_on_from_there(monkeypatch, epochs, done, seconds, loop):
    """In the last case the script repeats a step, which must show."""
    text = tqdm_log(monkeypatch, seconds, True, loop, epochs, initial=done % 20)
    expected = [(step, 101 - step) for step in range(done + 1, 20 * epochs[-1] + 21)]
    assert steps_and_losses(text, from_step=20 * epochs[0] + 10) == expected


def test_micro_batches_drawn_at_one_position_are_one_step():
    bar = "\r 25%|██▌ | {}/3 [00:02<00:06, 2.50it/s, loss={}]"
    draws = [(0, 9), (0, 8), (1, 8), (1, 7), (1, 6), (2, 6), (2, 5), (2, 4), (3, 4)]
    assert [step for step, _ in steps_and_losses("".join(bar.format(*draw) for draw in draws))] == [1, 1, 2, 2, 3, 3]


def test_steps_that_an_older_release_miscounted_are_not_compared():
    old = judge(steps(every=2, loss=[9 / (1 + step) for step in range(40)])).trace
    del old.facts["baseline"]
    verdict = judge(read(torchvision(range(4))), baseline=Baseline(recent=[old] * 3))
    assert (verdict.status, report(verdict, "baseline").status) == ("passed", "learning")
