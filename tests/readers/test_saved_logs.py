"""Logs as terminals, locales, containers and CI services leave them. Each must read as the clean log does."""

import json
import re

import pytest

from farm.events import Metrics, Notice
from farm.judging.replay import trace_of
from farm.readers.files import FileReader
from farm.readers.log import LogReader
from farm.util.errors import InputError
from tests.readers.test_log import SHAPES, log_of, read, steps_and_losses

ROWS = [(1000, 2.731, 1.239, 0.0003), (2000, 2.5, 1.002, 0.0003), (12000, -0.125, 1079.5, 0.0002)]
CLEAN = "".join("step {} | loss {} | grad_norm {} | lr {}\n".format(*row) for row in ROWS)
TIME = "2026-01-05T02:10:11.1234567Z"


def results(log, **options):
    """Returns everything that a log gives, but for the lines' numbers."""
    events = read(log, **options)
    for event in events:
        event.line = None
    return repr(events)


def each_line(form, log=CLEAN):
    return "".join(form(line) + "\n" for line in log.removesuffix("\n").split("\n"))


def grouped(thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    return "".join("step {:,} | loss {:,} | grad_norm {:,} | lr {:,}\n".format(*row) for row in ROWS).translate(marks)


DRESSED = {
    "tput": CLEAN.replace("loss", "\x1b[32mloss:\x1b(B\x1b[m"),
    "colours within a number": CLEAN.replace(".", "\x1b[0m.\x1b[1;36m"),
    "titles and links": each_line(lambda line: f"\x1b]0;loss 9\x07\x1b]8;;file:///a.py\x1b\\{line}\x1b]8;;\x1b\\"),
    "cursor moves for spaces": CLEAN.replace(" ", "\x1b[1C"),
    "cursor moves for returns": CLEAN.replace("\n", "\x1b[2K\x1b[1G"),
    "backspaces": CLEAN.replace("\n", "\b" * 40),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "ideographic spaces": CLEAN.replace(" ", "\u3000"),
    "zero-width spaces": CLEAN.replace(" ", " \u200b"),
    "tabs": CLEAN.replace(" ", "\t"),
    "full-width colons": CLEAN.replace("loss ", "loss\uff1a"),
    "minus signs": CLEAN.replace("-", "\u2212"),
    "en dashes": CLEAN.replace("-", "\u2013"),
    "smart quotes": re.sub(r"([a-z_]+) ", "\u201c\\1\u201d: ", CLEAN),
    "joined files with marks": each_line(lambda line: "\ufeff" + line + "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 appended to UTF-8": b"Starting\n" + CLEAN.encode("utf-16-le"),
    "cp1252": CLEAN.replace("loss ", "\xe9 loss\xa0").encode("cp1252"),
    "a hole of zeros": CLEAN.replace("\n", "\n" + "\0" * 100),
    "decimal commas": CLEAN.replace(".", ","),
    "English thousands": grouped(",", "."),
    "German": grouped(".", ","),
    "French": grouped("\u202f", ","),
    "Russian": grouped("\xa0", ","),
    "Swiss": grouped("\u2019", "."),
    "spaces": grouped(" ", ".").replace("1 079", "1079"),
    "underscores": grouped("_", "."),
}


@pytest.mark.parametrize("way", DRESSED)
def test_a_dressed_log_reads_as_the_clean_one(way):
    assert results(DRESSED[way]) == results(CLEAN)
    assert steps_and_losses(DRESSED[way]) == [row[:2] for row in ROWS]


WRAPPERS = {
    "docker": lambda line: json.dumps({"log": line + "\n", "stream": "stdout", "time": TIME}),
    "fluent bit": lambda line: json.dumps({"date": 1.5, "log": line, "kubernetes": {"pod_name": "a"}}),
    "journald": lambda line: json.dumps({"__REALTIME_TIMESTAMP": "17", "PRIORITY": "6", "MESSAGE": line}),
    "journald bytes": lambda line: json.dumps({"_PID": "7", "MESSAGE": list(line.encode(errors="surrogateescape"))}),
    "a JSON logger": lambda line: json.dumps({"level": 20, "ts": 1.5, "msg": line, "lineno": 7}),
    "cloud logging": lambda line: json.dumps({"textPayload": line, "insertId": "a"}),
    "CRI": lambda line: f"{TIME} stderr F {line}",
    "CRI in parts": lambda line: f"{TIME} stdout P {line[:21]}\n{TIME} stderr F hello\n{TIME} stdout F {line[21:]}",
    "kubectl": lambda line: f"[pod/eval-7/test] {TIME} {line}",
    "compose": lambda line: f"\x1b[36meval-1  | \x1b[0m{line}",
    "journalctl": lambda line: f"Jan  5 02:10:11 test python[123]: {line}",
    "journalctl iso": lambda line: f"2026-01-05T02:10:11+0100 node python[123]: {line}",
    "GitHub": lambda line: f"{TIME} {line}",
    "gh": lambda line: f"test\tRun eval\t{TIME} {line}",
    "GitLab": lambda line: f"{TIME} 01O {line}",
    "Jenkins": lambda line: f"[2026-01-05T02:10:11.123Z] {line}",
    "Buildkite": lambda line: f"\x1b_bk;t=1700000000000\x07{line}",
}
BOX = "-" * 30 + "\n| rollout/ |  |\n|    ep_rew_mean | 21.5 |\n" + "-" * 30 + "\n"
ALIGNED = "  step     loss  grad_norm       lr\n" + "".join("{:6} {:8} {:10} {:8}\n".format(*row) for row in ROWS)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_log_reads_as_the_bare_one(wrapper):
    logs = [log_of(shape, [2.5, "nan"]) for shape in SHAPES if shape != "upper"]
    logs += ["[rank1]:step=1 loss=2\n", "Missing keys: ['a']\n", ALIGNED] + [BOX] * (wrapper != "CRI in parts")
    for log in logs:
        assert results(each_line(WRAPPERS[wrapper], log)) == results(log) != "[]"


def test_docker_cuts_a_long_line_into_records():
    line = "x" * 16_370 + " step=1 loss=2.7315\n"
    log = "".join(json.dumps({"log": part, "stream": "stdout"}) + "\n" for part in (line[:16_384], line[16_384:]))
    assert steps_and_losses(log) == [(1, 2.7315)]


@pytest.mark.parametrize("name", ["loss", "tokens_per_second"])
def test_a_record_of_metrics_with_a_message_is_no_wrapper(name):
    assert read(json.dumps({"message": "done", name: 1.5})) == [Metrics(values={name: 1.5}, line=1)]


def test_a_pattern_sees_the_line_as_it_was_written_and_as_it_was_cleaned():
    for pattern in (r"^cost (?P<loss>\S+)$", r"Z cost (?P<loss>\S+)", "cost\xa0(?P<loss>.+)"):
        assert steps_and_losses(f"{TIME} cost\xa0\x1b[1m2,7315\x1b[0m\n", patterns=[pattern]) == [(None, 2.7315)]


TABLES = {
    "aligned": ALIGNED,
    "one space": re.sub(" +", " ", ALIGNED),
    "tabs": re.sub("(?<=\\S) +", "\t", ALIGNED),
    "commas": re.sub("(?<=\\S) +", ",", ALIGNED),
    "decimal commas": ALIGNED.replace(".", ","),
    "a comment": "#" + ALIGNED[1:],
    "markdown": each_line(lambda line: "| " + " | ".join(line.split()) + " |", ALIGNED).replace("\n", "\n|---|---|\n", 1),
    "rich": each_line(lambda line: "│ " + " │ ".join(line.split()) + " │", ALIGNED),
    "a logger": each_line(lambda line: "2026-01-05 02:10:11,123 INFO:root: " + line, ALIGNED),
    "pandas": "".join(f"{index}{line}\n" for index, line in zip(" 012", ALIGNED.splitlines(), strict=True)),
    "remarks": ALIGNED.replace("\n", "\nComputing the loss for this epoch\n"),
    "headers again": ALIGNED.replace("\n", "\n" + ALIGNED.splitlines()[0] + "\n"),
    "other tables": ALIGNED + "50 2 1 0\n".join(["Confusion:\n   class   precision   recall   support\n", "0 0.9 0.8 100\n"]),
}  # fmt: skip


@pytest.mark.parametrize("table", TABLES)
def test_columns_under_a_header_read_as_named_values(table):
    assert results(TABLES[table]) == results(CLEAN)


def test_names_of_two_words_and_blank_cells():
    log = "Step  Training Loss  Validation Loss\n  10          2.5\n  20          nan              2.25\n"
    aligned = log.replace("     2.5", "       2.5").replace("     nan", "       nan").replace("  2.25", "2.25")
    for text in (aligned, "Step\tTraining Loss\tValidation Loss\n10\t2.5\tNo log\n20\tnan\t2.25\n"):
        assert str(steps_and_losses(text, "Training Loss")) == "[(10, 2.5), (20, nan)]"
        assert steps_and_losses(text, "Validation Loss") == [(20, 2.25)]


def test_a_table_of_trials_is_no_curve():
    assert read("| Trial name | iter | loss |\n| train_a1 | 10 | 0.5 |\n| train_b2 | 10 | 0.7 |\n") == []


def notices(log, **options):
    return [event.message for event in read(log, **options) if isinstance(event, Notice)]


def test_a_table_that_sums_up_the_run_is_no_second_epoch():
    assert steps_and_losses(CLEAN + ALIGNED) == steps_and_losses(CLEAN)
    assert notices(CLEAN + ALIGNED)[0].startswith("the row of an earlier step on line 5 was not read")


@pytest.mark.parametrize(
    ("log", "name", "values", "taken"),
    [
        ("step 1 loss 2,731\nstep 2 loss 0,987\n", "loss", [2.731, 0.987], "a decimal comma"),
        ("step 1 reward 2,731\nstep 2 reward 987\n", "reward", [2731, 987], "a thousands separator"),
        ("step 1 loss 987.5\nstep 2 loss 2,731\n", "loss", [987.5, 2731], None),
        ("step 1 loss 2,731 lr 0.1\n", "loss", [2731], None),
        ("train: 50,000 val: 10,000\nstep=1,loss=2.5,3 left\n", "loss", [2.5], None),
        ("step 1 loss 2,5 tps=1.200\nstep 2 loss 2,4e-1 tps=1,5\n", "tps", [1200, 1.5], None),
        ("02:10:11,123 step 1,000 loss 2,731e-2\n", "loss", [0.02731], None),
    ],
)
def test_a_comma_before_three_digits_is_settled_by_the_other_numbers_or_is_mentioned(log, name, values, taken):
    assert [value for _, value in steps_and_losses(log, name)] == values
    expected = f"the comma of 2,731 on line 1 was taken for {taken}; print numbers without commas to leave no doubt"
    assert notices(log) == [expected] * bool(taken)


def test_other_ways_to_write_what_is_not_finite():
    shown = ["1.#QNAN0", "-1.#IND", "-nan(ind)", "1.#INF00", "\u2212\u221e"]
    assert [str(x) for _, x in steps_and_losses("".join(f"step=1 loss={x}\n" for x in shown))] == [
        *["nan"] * 3,
        *["inf", "-inf"],
    ]


@pytest.mark.parametrize(
    "line",
    [
        "step 3 | loss 2.5x7",
        "step 3 | loss 2.5D-01",
        "step 3 | loss=None",
        "step 3 | loss",
        "step 3 | loss: \udc960.5",
        "step 3 -> loss -> nan",
        "at step 3 the loss is 2.5",
        "step 3 loss 2.5step 3 loss 2.6",
        "step 3 loss 2.5 step 4 loss 2.6",
        "step 3 loss 2.5 grad_norm=1.2e",
    ],
)
def test_a_line_that_looks_like_a_metrics_and_is_dropped_is_quoted_and_counted(line):
    first, total = notices(f"{CLEAN}{line}\n{line}\n")
    assert re.match(r"'(loss|grad_norm)' on line 4 was not read: .*step 3", first)
    assert total.startswith("in all, 2 lines")


def test_a_row_or_a_pattern_that_gives_no_value_is_mentioned():
    assert notices(ALIGNED + " 13000   2.") == ["the row on line 5 was not read: 13000 2."]
    assert notices(ALIGNED + "13000 ??? 1.0 0.1") == ["'loss' on line 5 was not read: 13000 ??? 1.0 0.1"]
    assert notices("cost ???", patterns=[r"cost (?P<loss>\S+)"]) == ["'loss' on line 1 was not read: cost ???"]


@pytest.mark.parametrize(
    "line",
    [
        "loss: cross_entropy",
        'File "loss.py", line 12, in loss_fn',
        "    return loss / 2",
        "    return 0",
        "step 5 loss_fn=mse loss 2.5",
        "Saving the best model, with a loss of 0.3",
        "wrote epoch=1-val_loss=0.35.ckpt and model-loss-0.3.pt",
        "Epoch 3: val_loss improved from 0.5 to 0.4",
        "python train.py --max-grad-norm 1.0 --loss_weight 2",
    ],
)
def test_a_line_that_only_mentions_a_loss_gets_no_note(line):
    assert notices(f"{CLEAN}{line}\n") == []


def test_a_coloured_bar_is_read_when_its_pipe_goes_quiet():
    reader = LogReader()
    assert reader.feed(b"\r\x1b[32m 25%|##| 1/4 [00:02<00:06, 2,50it/s, loss=2,5]\x1b(B\x1b[m") == []
    assert reader.idle() == [Metrics(values={"loss": 2.5}, step=1, line=1)]


def test_each_way_gives_the_same_loss_from_a_saved_file(tmp_path):
    logs = DRESSED | TABLES | {name: each_line(wrapper) for name, wrapper in WRAPPERS.items()}
    logs |= {encoding: CLEAN.encode(encoding) for encoding in ("utf-16-be", "utf-32")}
    found = {}
    for name, log in logs.items():
        (tmp_path / "train.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        try:
            loss = trace_of(tmp_path / "train.log").loss
            found[name] = list(zip(loss.steps, loss.values, strict=True))
        except InputError as error:
            found[name] = str(error)
    assert {name: each for name, each in found.items() if each != [row[:2] for row in ROWS]} == {}


@pytest.mark.parametrize("filler", [b"x", b"\0"])
def test_a_saved_line_is_refused_only_past_its_limit(filler):
    reader, chunk = FileReader("train.log", CLEAN.encode()), filler * 1_000_000
    for data in [CLEAN.encode(), *[chunk] * 3, b"\n", *[chunk] * 64]:
        reader.feed(data)
    with pytest.raises(InputError, match=r"train\.log: line 5 is longer than the limit of 64,000,000 bytes"):
        reader.feed(chunk)
