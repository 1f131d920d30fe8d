import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.events import Load, Metrics, Notice, Sync
from farm.readers.log import LogReader
from tests.helpers.judging import judge

# Each has a step, a loss and a norm to fill in, and says which series they must become.
SHAPES = {
    "opentau": ("INFO 2026-01-05 02:10:11 s/train.py:1168 step:{s} smpl:640 total_loss:{l} mse_loss:0.123 lr:1.0e-04 grad_norm:{n}", "total_loss", "grad_norm"),
    "lerobot": ("INFO 2026-01-05 02:10:11 ts/train.py:232 step:{s} smpl:10K ep:25 epch:0.50 loss:{l} grdn:{n} lr:1.0e-04", "loss", "grdn"),
    "megatron": (" [2026-01-05 02:10:11] iteration {s:8}/     100 | learning rate: 3.000000E-05 | lm loss: {l} | loss scale: 1.0 | grad norm: {n} | number of skipped iterations:   0 |", "lm loss", "grad norm"),
    "titan": ("[rank0]:[titan] 2026-01-05 02:10:11,123 - root - INFO - \x1b[31mstep: {s:2}  \x1b[32mloss:  {l}  \x1b[38;2;180;60;0mgrad_norm:  {n}  memory:  1.10GiB(1.20%)  tps: 123,456\x1b[39m", "loss", "grad_norm"),
    "trainer4": ("{{'loss': {l}, 'grad_norm': {n}, 'learning_rate': 4.5e-05, 'epoch': 0.{s:02}}}", "loss", "grad_norm"),
    "trainer5": ("{{'loss': '{l}', 'grad_norm': '{n}', 'learning_rate': '5e-05', 'epoch': '0.{s:02}'}}", "loss", "grad_norm"),
    "verl": ("\x1b[36m(TaskRunner pid=123)\x1b[0m step:{s} - actor/pg_loss:{l} - actor/grad_norm:{n} - critic/score/mean:0.400", "actor/pg_loss", "actor/grad_norm"),
    "nanogpt": ("iter {s}: loss {l}, time 45.67ms, mfu 12.34%", "loss", None),
    "llama2.c": ("{s} | loss {l} | lr 5.000000e-04 | 35.20ms | mfu 1.25%", "loss", None),
    "plain": ("step={s} loss={l} grad_norm={n} lr=2.99e-03", "loss", "grad_norm"),
    "upper": ("2026-01-05T02:10:11.1234567Z STEP={s} LOSS={l} GRAD_NORM={n}\r", "LOSS", "GRAD_NORM"),
    "wrapped": ("step {s}, loss = tensor({l}, device='cuda:0', grad_fn=<NllLossBackward0>), gnorm=np.float64({n})", "loss", "gnorm"),
    "json": ('INFO {{"step": {s}, "train/loss": {l}, "train/grad_norm": {n}}}', "train/loss", "train/grad_norm"),
    "epochs": ("Epoch [1/2], Step [{s}/100], Loss: {l}", "Loss", None),
    "stepless": ("caf\udce9 loss: {l}", "loss", None),
    "lightning": ("\rEpoch 0:  25%|██▌       | {s}/20 [00:02<00:06,  2.50it/s, loss={l}, v_num=0]", "loss", None),
}  # fmt: skip
LOSSES = [2.5, 2.25, 2.0, 1.75, 1.5, 1.25]


def read(data, **options):
    reader = LogReader(**options)
    return reader.feed(data if isinstance(data, bytes) else data.encode(errors="surrogateescape")) + reader.close()


def log_of(shape, losses):
    return "".join(SHAPES[shape][0].format(s=step, l=loss, n=step / 4) + "\n" for step, loss in enumerate(losses, 1))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_values(shape):
    verdict = judge(read(log_of(shape, LOSSES)))
    _, loss, norm = SHAPES[shape]
    assert (verdict.status, verdict.series["loss"], verdict.series.get("grad_norm")) == ("passed", loss, norm)
    assert (verdict.trace.loss.steps, verdict.trace.loss.values) == ([1, 2, 3, 4, 5, 6], LOSSES)


@pytest.mark.parametrize("bad", ["nan", "NaN", "-inf"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_shows_a_nan_at_its_step(shape, bad):
    finding = judge(read(log_of(shape, [*LOSSES[:3], bad, *LOSSES[4:]]))).findings[0]
    assert (finding.check, finding.step, finding.line) == ("finite", 4, 4)


def steps_and_losses(text, name="loss", **options):
    return [(each.step, each.values[name]) for each in read(text, **options) if name in getattr(each, "values", ())]


def test_rounded_steps_are_told_apart():
    shown = ["400", "800", "1K", "2K", "2K", "2K", "3K(2800)"]
    text = "".join(f"step:{step} loss:0.{9 - index}\n" for index, step in enumerate(shown))
    assert [step for step, _ in steps_and_losses(text)] == [400, 800, 1200, 1600, 2000, 2400, 2800]


@pytest.mark.parametrize("line", ["{} | loss 1.5 | lr 0.1", "  {}/90 | loss: 1.5"])
def test_a_leading_number_is_the_step_of_a_line_that_names_none(line):
    text = "step 0: train loss 4.8, val loss 4.9\n" + "".join(line.format(step) + "\n" for step in (0, 10, 20))
    assert steps_and_losses(text) == [(0, 1.5), (10, 1.5), (20, 1.5)]
    assert steps_and_losses("0 | loss 1.5 | step 7\n3 | 200 | loss 1.4\n") == [(7, 1.5), (None, 1.4)]


def test_steps_that_restart_each_epoch_go_on():
    text = "".join(f"epoch {epoch} step {step} loss 1.{epoch}{step}\n" for epoch in (1, 2) for step in (1, 2, 3))
    assert [step for step, _ in steps_and_losses(text)] == [1, 2, 3, 4, 5, 6]


def test_a_loss_that_vanishes_is_nan_unless_loss_scaling_skipped_the_step():
    line = " iteration {}/ 9 | {}loss scale: {} | grad norm: 1.0 | number of skipped iterations: {} |\n"
    first = line.format(1, "lm loss: 7.1 | ", 1024.0, 0)
    assert math.isnan(steps_and_losses(first + line.format(2, "", 1.0, 0), "lm loss")[1][1])
    assert len(steps_and_losses(first + line.format(2, "", 512.0, 1), "lm loss")) == 1


@pytest.mark.parametrize(
    "line",
    [
        "[titan] 2026-01-05 02:10:11,123 - root - INFO - validate step:  7  loss:  6.1234",
        "step 7: val loss 6.1234",
        " validation loss at iteration 7 | lm loss value: 6.1234 | lm loss PPL: 4.5E+02 |",
        "step=7 split=val loss=6.1234",
        "[eval] step=7 loss=6.1234",
    ],
)
def test_evaluation_is_not_training(line):
    verdict = judge(read(line))
    assert list(verdict.series) == ["eval_loss"]
    assert (verdict.trace.loss.steps, verdict.trace.loss.values) == ([7], [6.1234])


def test_settings_and_prose_are_not_metrics():
    text = "max_steps=100 lr=0.001 max_grad_norm=1.0 loss_weight=0.5\nbest_val_loss=inf\nSaving at step 100\nloss scale: inf\n"
    verdict = judge(read(text))
    assert (verdict.series, verdict.last_step) == ({}, None)
    assert [finding.check for finding in verdict.findings] == ["progress"]


def test_lightning_first_redraws_the_old_loss():
    bar = "\rEpoch {}: 25%|██▌ | {}/3 [00:02<00:06, 2.50it/s, v_num=0{}]"
    draws = [(0, 1, None), (0, 1, 3), (0, 2, 3), (0, 2, 2), (0, 3, 2), (0, 3, 2), (1, 0, 2), (1, 1, 2), (1, 1, "nan.0")]
    found = steps_and_losses("".join(bar.format(e, n, "" if x is None else f", loss={x}") for e, n, x in draws))
    assert str(found) == "[(1, 3.0), (2, 2.0), (3, 2.0), (4, nan)]"


def test_a_bar_that_gets_its_loss_before_it_moves():
    bar = "\r 25%|██▌ | {}/3 [00:02<00:06, 2.50it/s, loss={}]"
    draws = [(0, 3), (1, 3), (1, 2), (2, 2), (2, 1), (3, 1)]
    assert steps_and_losses("".join(bar.format(*draw) for draw in draws)) == [(1, 3), (2, 2), (3, 1)]


@pytest.mark.parametrize("buffered", [False, True])
def test_trainers_lines_take_their_steps_from_its_bar(buffered):
    bar = "\r 50%|█████     | {}/30 [00:07<00:07,  3.55s/it]"
    lines = [f"{{'loss': '{loss}', 'epoch': '0.{loss}'}}\n" for loss in (3, 2, 1)]
    text = bar.format(0)
    for step, line in zip((10, 20, 30), lines, strict=True):
        text += bar.format(step - 1) + "\r" + " " * 40 + "\r" + line * (not buffered) + bar.format(step)
    assert steps_and_losses(text + "".join(lines) * buffered) == [(10, 3), (20, 2), (30, 1)]


def test_stepless_lines_of_four_ranks_count_once_and_own_repeats_stay():
    losses = [5, 4, 3, 3, 2, 1]
    for ranks in (1, 4):
        assert [x for _, x in steps_and_losses("".join(f"loss={x}\n" * ranks for x in losses))] == losses
    assert len(steps_and_losses("loss=1.0\n" * 100)) == 100


def test_the_text_false_is_false():
    events = read(
        "DEBUG s/train.py:261 step=3, accelerator.sync_gradients=False\n[rank1] step=3, sync_gradients=True\n"
    )
    assert events == [Sync(boundary=False, step=3, line=1), Sync(boundary=True, step=3, rank=1, line=2)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Missing keys when loading state dict: 9 keys\n  - head.weight\n  - head.bias\n  ... and 7 more\n"
            "Unexpected keys when loading state dict: 1 keys\n  - old.weight\n",
            {"missing": ["head.weight", "head.bias"], "unlisted_missing": 7, "unexpected": ["old.weight"]},
        ),
        ("All keys loaded successfully!", {}),
        ("_IncompatibleKeys(missing_keys=['a.0'], unexpected_keys=[])", {"missing": ["a.0"]}),
        ('\tUnexpected key(s) in state_dict: "a", "b.1". \n\tsize mismatch for c: copying', {"unexpected": ["a", "b.1"], "mismatched": ["c"]}),
        (
            "[transformers] \x1b[1mNet LOAD REPORT\x1b[0m from: x\nKey | Status |\n---+---\nh.{0, 2}.w | MISSING    | \n"
            "wpe | MISMATCH   | Reinit\n\nNotes:\n- MISSING:\tthose were new\n",
            {"missing": ["h.0.w", "h.2.w"], "mismatched": ["wpe"], "what": "Net"},
        ),
    ],
)  # fmt: skip
def test_load_reports(text, expected):
    assert read(text) == [Load(line=1, **expected)]


def test_the_users_own_pattern():
    events = read("it#1,200 cost is 0.5\n", patterns=[r"it#(?P<step>\S+) cost is (?P<loss>\S+)"])
    assert events == [Metrics(values={"loss": 0.5}, step=1200, line=1)]


def test_names_that_differ_only_in_a_digit():
    events = read("step=1 top1=0.5 loss=1\nstep=1 top5=0.7 loss=1\n" * 2)
    assert [next(iter(event.values)) for event in events] == ["top1", "top5", "top1", "top5"]


def test_a_huge_line_is_cut_and_the_next_is_read():
    reader = LogReader()
    events = [event for _ in range(100) for event in reader.feed(b"x" * 1_000_000)] + reader.feed(b"\nstep=1 loss=2\n")
    assert [type(event) for event in events] == [Notice, Metrics]


PIECES = [log_of(shape, [1.5, "nan"]).encode(errors="surrogateescape") for shape in SHAPES]
PIECES += [b"\r", b"\n", b"\r\n", b"Missing keys: 2 keys\n", b"  - a\n", b"step:2K loss=", b"9" * 400, b"\r      \r", b"1e999", b"loss=1\n"]  # fmt: skip
STREAMS = st.lists(st.sampled_from(PIECES) | st.binary(max_size=12), max_size=12).map(b"".join)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(STREAMS, st.lists(st.integers(1, 60), min_size=1, max_size=8))
def test_any_split_gives_the_same_events_and_nothing_crashes(data, sizes):
    reader, events, position = LogReader(), [], 0
    while position < len(data):
        size = sizes[position % len(sizes)]
        events += reader.feed(data[position : position + size])
        position += size
    assert repr(events + reader.close()) == repr(whole := read(data))
    assert judge(whole).status in ("passed", "regressed")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", ["a", " ", "1", "a ", "'a", "| a", "loss ", "%|", "key [", "1it [", "a:", "missing keys", "1,", "eval "])  # fmt: skip
def test_no_long_line_hangs_the_reader(unit):
    assert isinstance(read("loss=1 ] " + unit * (70_000 // len(unit))), list)


@pytest.mark.parametrize(
    "line",
    [
        lambda epoch, step: f"Epoch {epoch}/3\n" * (step == 1) + f"step {step} loss 1.5\n",
        lambda epoch, step: f"Epoch: [{epoch}][ {step}/2]\tLoss 1.5 (1.6)\n",
        lambda epoch, step: (
            f"epoch={epoch} step={step} loss=1.5\n" + f"epoch={epoch} global_step={2 * epoch} acc=1\n" * (step == 2)
        ),
    ],
)
def test_other_ways_to_restart_each_epoch(line):
    assert judge(read("".join(line(epoch, step) for epoch in (1, 2, 3) for step in (1, 2)))).trace.loss.steps == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


@pytest.mark.parametrize(
    "line",
    [
        "Resumed from step 30, loss 1.4",
        "Loaded checkpoint: step=30 lr=0.1",
        "Scheduler: warmup until step 100, lr 0.001",
    ],
)
def test_a_line_that_only_tells_of_a_step_is_none(line):
    assert read(line) == []


def test_a_name_that_comes_again_for_validation():
    assert read("step 4 | train: loss=1.2 | val: loss=3")[0].values == {"loss": 1.2, "eval/loss": 3}


@pytest.mark.parametrize(
    "line",
    [
        "Missing keys (2): ['a.w', 'b']",
        "Missing keys: {'a.w', 'b'}",
        "step=0 missing keys in source state_dict: a.w, b",
    ],
)
def test_other_ways_to_list_missing_keys(line):
    assert read(line) == [Load(missing=["a.w", "b"], line=1)]


def passes(*rounds):
    """A log in which each list of (loss, norm) is numbered from 1."""
    rows = (row for each in rounds for row in enumerate(each, 1))
    return read("".join(f"step={step} loss={loss} grad_norm={norm}\n" for step, (loss, norm) in rows))


def test_steps_that_restart_with_no_epoch_go_on_counting_where_the_loss_goes_on():
    first, second = [(loss, 1) for loss in LOSSES], [(1.25 - step / 50, 1) for step in range(1, 7)]
    healthy = judge(passes(first, second), steps=12)
    assert (healthy.status, healthy.trace.loss.steps) == ("passed", list(range(1, 13)))
    frozen = judge(passes(first, [(loss, 0) for loss, _ in second]))
    assert "has been 0 since step 7" in frozen.findings[0].message


@pytest.mark.parametrize(("shift", "notices"), [(0, 0), (0.01, 1)])
def test_another_ranks_or_runs_lines_are_no_second_epoch(shift, notices):
    verdict = judge(passes([(loss, 1) for loss in LOSSES], [(loss + shift, 1) for loss in LOSSES]))
    assert (verdict.status, verdict.last_step, len(verdict.notices)) == ("passed", 6, notices)


def test_an_evaluations_own_batch_numbers_are_no_progress():
    batches = "".join(f"Validation step {batch}/20 loss=1.3\n" for batch in range(1, 21))
    assert "ended at step 6" in judge(read(log_of("plain", LOSSES) + batches), steps=20).findings[0].message
    assert judge(read(log_of("plain", LOSSES) + "step=7 val_loss=1.3\n"), steps=7).status == "passed"


@pytest.mark.parametrize("seed", range(20))
def test_noisy_epochs_are_all_counted(seed):
    chance = random.Random(seed)
    epochs = [[(1 + math.exp(-(e * 50 + s) / 200) + chance.gauss(0, 0.1), 1) for s in range(50)] for e in range(6)]
    assert judge(passes(*epochs)).last_step == 300


def test_an_epoch_that_diverges_from_its_first_step():
    verdict = judge(passes([(loss, 1) for loss in LOSSES], [(20 + step, 1) for step in range(40)]))
    assert "has diverged since step 7" in verdict.findings[0].message


def test_evaluations_follow_steps_that_restart():
    epochs = ([loss - 1.25 * epoch for loss in LOSSES] for epoch in range(2))
    text = "".join(log_of("plain", losses) + "step=6 val_acc=0.8\n" for losses in epochs)
    assert judge(read(text)).trace.curves["val_acc"].steps == [6, 12]


FRAME = '  File "/a/train.py", line 3, in main\n'
QUOTED_SOURCE = {
    "frame": f'Traceback (most recent call last):\n{FRAME}    log({{"loss": 9}})\n    ~~~^^^\nValueError: no\n',
    "statement": f"{FRAME}    log(\n        loss=9,\n    )\n",
    "rank": f"[rank0]: {FRAME}[rank0]:     loss = 9 * x\n",
    "warning": "/a/train.py:3: UserWarning: slow\n  loss = 9 * x\n",
    "logged warning": "WARNING:py.warnings: /a/train.py:3: UserWarning: slow\n  loss = 9 * x\n",
    "rich": "╭─── Traceback (most recent call last) ───╮\n│ /a/train.py:3 │\n│ ❱ 3 │ loss = 9 │\n╰───╯\n",
}


@pytest.mark.parametrize("kind", QUOTED_SOURCE)
def test_quoted_source_gives_no_metrics_and_hides_none_that_follow(kind):
    assert steps_and_losses(f"step=1 loss=3\n{QUOTED_SOURCE[kind]}    step=2 loss=2\n") == [(1, 3), (2, 2)]


def test_a_line_that_may_be_real_is_mentioned_where_source_was_due():
    warning = "/a/train.py:3: UserWarning: slow\n"
    (notice,) = read(warning + "  step=2 loss=2\n")
    assert "line 2 was not read" in notice.message
    assert steps_and_losses(warning + "step=2 loss=2\n") == [(2, 2)]
    assert steps_and_losses(warning + "  5%|#  | 1/20 [00:01<00:09, 9.5it/s, loss=2]\n") == [(1, 2)]


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize(
    "key", ["3d/loss", "Δloss", "损失", "perte_é", "%acc", "it's", "<pad> loss", "a\\b", "x" * 200]
)
def test_a_json_key_is_read_as_it_is_reported(key, escaped):
    (event,) = read("INFO " + json.dumps({"step": 1, key: 2, "7": 3, "note": "a", "lr": 1}, ensure_ascii=escaped))
    assert event.values == {key: 2, "lr": 1}


@pytest.mark.parametrize("name", ["3d_loss", "loss(aux)", "loss[0]"])
def test_an_odd_name_without_quotes_is_mentioned(name):
    notices = [each.message for each in read(f"step=1 loss=2 {name}=nan\n") if isinstance(each, Notice)]
    assert notices == [f"{name!r} on line 1 was not read: step=1 loss=2 {name}=nan"]


def test_nested_dicts_keep_their_losses_apart():
    (event,) = read(str({"step": 1, "val": {"loss": 9}, "train": {"loss": 2}, "aux": {"loss": 3}, "lr": 1}))
    assert (event.step, event.values) == (1, {"eval/loss": 9, "loss": 2, "aux/loss": 3, "lr": 1})


@pytest.mark.parametrize("command", ["+ python3 -u train.py", "Running: SEED=x torchrun --standalone -m train"])
def test_a_printed_commands_arguments_are_no_metrics(command):
    assert steps_and_losses(f"{command} loss=9 step=500\npython INFO train.py step=1 loss=2\n") == [(1, 2)]


def test_further_records_in_a_line_of_escaped_json_are_mentioned():
    events = read(json.dumps(json.dumps([{"step": 1, "loss": 2}, {"step": 2, "loss": math.nan}])))
    assert any(isinstance(each, Notice) and "'loss' on line 1 was not read" in each.message for each in events)
