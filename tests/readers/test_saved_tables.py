"""Tables and JSON as trackers, spreadsheets and scripts save them."""

import json

import pytest

from farm.api import InputError, check
from farm.readers import json_document
from farm.readers.csv_rows import CsvRows
from farm.readers.headers import MAX_COLUMNS
from farm.readers.records import MAX_RECORD
from tests.readers.samples import GOOD, STEPS, json_lines, records, save, statuses, table, verdicts

PLAIN = table("step,loss", "{s},{v}")
COLUMNS = {"step": STEPS, "loss": GOOD}


def wandb(run):
    return table(f'"Step","{run} - train/loss","{run} - train/loss__MIN","{run} - train/loss__MAX"', '"{s}","{v}","{v}","{v}"')  # fmt: skip


CLEAN = {
    "text-columns.csv": table("step,loss,loss_fn,lr_scheduler,eval_loss_name", "{s},{v},l1,cosine,mse"),
    "loss-function.csv": table("step,loss,train_loss", "{s},focal_2.0,{v}"),
    "yolo.csv": table("   step,   loss, metrics/mAP_0.5:0.95", "  {s},  {v},  0.5"),
    "numbered-columns.csv": table("step,loss,0,1,2", "{s},{v},7,8,9"),
    "settings-in-names.txt": table("step,recall@k=5,loss,AP(iou=0.5)", "{s},0.5,{v},0.5"),
    "unit-column.csv": table("unit,metric,step,value", "step,loss,{s},{v}"),
    "coloured.csv": table("\x1b[1mstep,loss\x1b[0m", "\x1b[32m{s}\x1b[0m,\x1b[31m{v}\x1b[0m"),
    "coloured.jsonl": table("", '\x1b[1m{{"step": {s}, "loss": \x1b[36m{v}\x1b[0m}}'),
    "coloured-text.jsonl": table("", '{{"step": {s}, "loss": "\\u001b[36m{v}\\u001b[0m"}}'),
    "beside-a-bar.jsonl": table("", '\r 5%|#  | {s}/20 [00:01<00:09, 9.5it/s]{{"step": {s}, "loss": {v}}}'),
    "numpy.csv": table("# step,loss", "{s:.18e},{v:.18e}"),
    "numpy.txt": table("# step loss", "{s:.18e} {v:.18e}"),
    "titles.csv": "Loss of run 7\nMetric,loss\nSeed,3\n\n" + PLAIN,
    "group-names.csv": "loss,loss\n" + PLAIN,
    "excel.csv": "sep=;\n" + table("Step;Loss;Tokens", "{s};{c};1.024"),
    "list-of-gpus.csv": table("gpus,step,loss", '"0,1",{s},{v}'),
    "whole-rate.csv": table("step,lr,tokens,loss,acc", "{s},1,{s}0,{v},07"),
    "mixed-marks.csv": table("time;step;loss", "1700000000.5;{s};{c}"),
    "markdown.csv": "```\n" + table("| step | loss |\n|---|---|", "| {s} | {v} |") + "```\n",
    "tensors.csv": table("step,loss", "{s},\"tensor({v}, device='cuda:0')\""),
    "notes.csv": table("step,note,loss", '{s},"one, ""two""\nthree",{v}'),
    "long-cell.csv": table("step,loss,config", "{s},{v},").replace(",\n", f",{'x' * 200_000}\n", 1),
    "new-column.csv": table("step,loss", "{s},{v}", GOOD[:9], STEPS[:9]) + table("lr,step,loss", "1,{s},{v}", GOOD[9:], STEPS[9:]),
    "melted.csv": table("step,variable,value", "{s},lr,0.1") + table("", "{s},loss,{v}"),
    "mlflow.csv": table("Run,Run ID,metric,step,timestamp,value", "eval-loss,3fa,loss,{s},17000{s},{v}"),
    "split.csv": table("Step,Split,Loss", "{s},train,{v}\n{s},val,9"),
    "own-dashes.csv": table("step,train - loss,val - loss", "{s},{v},9"),
    "run-called-test.csv": table("run,step,loss", "test,{s},{v}"),
    **{f"wandb-{index}.csv": wandb(run) for index, run in enumerate(["test-run", "bert-base", "no loss - eval", "lr: 0.1"])},
    "run-test-tag-Loss_train.csv": table("Wall time,Step,Value", "17000{s}.5,{s},{v}"),
    "run_eval,tag_loss (1).csv": table("Wall time,Step,Value", "17000{s}.5,{s},{v}"),
    "train_loss.csv": table("Wall time,Step,Value", "17000{s}.5,{s},{v}"),
    "run-.-tag-loss.json": json.dumps([[1.7e9 + step, step, loss] for step, loss in zip(STEPS, GOOD, strict=True)]),
    "cloudwatch.csv": table("timestamp,message", '17000{s},"step={s}, loss={v}"'),
    "one-column.csv": table("message", '"step={s} loss={v}"'),
    "unnamed-column.csv": table("when,output", "noon,step={s} loss={v}"),
    "prose-first.csv": table("level,message\ninfo,compiling the loss", "info,step={s} loss={v}"),
    "settings-table.log": "| name | value |\n| width | 8 |\n# the usual loss\nstarting on 2\n" + table("", "step={s} loss={v}"),
    "really-a-log.csv": table("", "step={s} loss={v}"),
    "docker.log": json_lines({"log": f"step={each['step']} loss={each['loss']}\n", "stream": "stdout"} for each in records()),
    "step-beside-message.jsonl": json_lines({"step": each["step"], "msg": f"loss={each['loss']}"} for each in records()),
    "long-first-line.jsonl": json_lines([{"seed": 1, "vocabulary": ["word"] * 400_000}, *records()]),
    "long-first-line.log": json_lines([{"seed": 1, "notes": "x" * 300_000}, *records()]),
    "settings-first.jsonl": json_lines([{"loss": "l1", "seed": 1}, *records()]),
    "as-text.jsonl": json_lines({"step": str(each["step"]), "loss": [each["loss"]]} for each in records()),
    "jq.jsonl": "".join(json.dumps(each, indent=2) + "\n" for each in records()),
    "mlflow.json": json.dumps({"metrics": [{"key": "loss", "value": each["loss"], "step": each["step"]} for each in records()]}),
    "columns.json": json.dumps(COLUMNS | {"final_loss": 1.1, "layers": [{"width": 8}]}),
    "splits.json": json.dumps({"train": records(), "val": records([9] * 20)}),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}, separators=",:"),
    "wandb.table.json": json.dumps({"columns": list(COLUMNS), "data": list(zip(STEPS, GOOD, strict=True))}),
    "inner-history.json": json.dumps({"callback": {"log_history": [{"loss": 9}]}, "log_history": records()}, indent=1),
}  # fmt: skip


@pytest.mark.parametrize("name", CLEAN)
def test_a_saved_file_gives_the_clean_files_result(name):
    (verdict,) = verdicts(name, CLEAN[name])
    curve = verdict.trace.curves[verdict.series["loss"]]
    assert (verdict.status, curve.steps, curve.values) == ("passed", STEPS, GOOD)
    assert verdict.notices == []


def test_an_exports_metric_goes_by_its_own_name_and_by_the_one_that_the_user_gives():
    download = table("Wall time,Step,Value", "17000{s}.5,{s},{v}")
    for name, text, arguments in (
        ("a.csv", wandb("test"), {"asserts": "train/loss < 2"}),
        ("a.csv", wandb("test"), {"series": {"loss": "test - train/loss"}}),
        ("run-1-tag-train_loss.csv", download, {"asserts": "train/loss < 2"}),
        ("run-1-tag-train_loss.csv", download, {"series": {"loss": "Value"}}),
        ("a.csv", table("n,cost", "{s},{v}"), {"series": {"loss": "cost", "step": "n"}}),
    ):
        assert statuses(name, text, **arguments) == {"": "passed"}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", PLAIN + "total,30\n,1.5\n", "lines 22, 23: not read (it has no step)"),
        ("a.csv", table("time,step,loss", "noon,{s},{v}") + "Total,210,30\n", "line 22: not read (it is a total)"),
        ("a.csv", table("epoch,loss", "{s},{v}") + "Sum,30\n", "line 22: not read (it is a total)"),
        ("a.csv", PLAIN + "# 21,9\n", "line 22: not read (a comment)"),
        ("a.csv", PLAIN + "Saving, at last, the model\n" * 7, "lines 22, 23, 24, 25, 26 and 2 more: not read"),
        ("a.csv", table("step,loss\ncount,loss units", "{s},{v}"), "line 2: not read (it has no numbers)"),
        ("a.csv", table("step,loss", "{s}k,{v}"), "the step is not a number, so the row was counted"),
        ("a.csv", "0,3.5\n" + PLAIN, "line 1: not read (it is above the header)"),
        ("a.csv", table("step,loss,lr", "{s},{v},1") + "21,1", "line 22: not read (it is cut short)"),
        ("a.csv", table("step,loss,lr", "{s},{v},1") + "21,,1\n", "line 22: the empty loss was taken as not logged"),
        ("a.csv", table("step,loss,acc", "{s},{v},1") + "21,1,oops\n", "line 22: the text under 'acc' was not read"),
        ("a.csv", 'step,loss\n1,"1,234"\n2,987\n', "the comma in '1,234' under 'loss' was taken as a decimal mark"),
        ("a.csv", wandb("group") + "21,1,0.5,1.5\n", "W&B's means"),
        ("a.jsonl", json_lines(records()) + "Killed\n", "line 21: not read (it is no JSON object)"),
        ("a.jsonl", json_lines(records()) + '{"step": 21, "lo', "line 21: not read (it is cut short)"),
        ("a.json", json.dumps([*records(), "x", 3]), "2 records: not read (it is no JSON object)"),
    ],
    ids=range(16),
)
def test_what_is_left_out_is_mentioned(name, text, expected):
    (verdict,) = verdicts(name, text)
    assert expected in "\n".join(verdict.notices)


REFUSED = {
    "'oops' under 'loss' is not a number": ("a.csv", PLAIN + "21,oops\n"),
    "line 2: 'oops' under 'lr' is not a number": ("a.csv", "step,loss,lr\n1,2,oops\n2,1,0.1\n"),
    "line 21: 'oops' under 'loss'": ("a.jsonl", json_lines([*records(), {"step": 21, "loss": "oops"}])),
    "what the earlier '1,234' means": ("a.csv", 'step,loss\n1,"1,234"\n2,987.5\n'),
    "line 2 has 2,696 under 'loss' and 'lr', which looks like one number": ("a.csv", table("step,loss,lr", "{s},{c}")),
    "has 0,9 under 'loss' and 'val_loss'": ("a.csv", "step,loss,val_loss,acc\n1,0,9\n2,0,7\n3,0,4\n"),
    "has 0,001 under 'lr' and 'loss'": ("a.csv", table("step,lr,loss,acc,f1", "{s},0,001,{c}")),
    "under 'value' and 'note'": ("a.csv", table("step,tag,value,note", "{s},loss,{c}")),
    "a.csv: it holds no loss, only lr": ("a.csv", table("step,lr", "{s},0.1")),
    'only lr, cost. Name the loss with `series={"loss"': (
        "a.jsonl",
        table("", '{{"step": {s}, "lr": 0.1, "cost": {v}}}'),
    ),
    "line 2 opens a quoted cell": ("a.csv", 'step,loss,note\n1,2,"a\n2,nan,b\n3,1,"c"\n'),
    "line 102 is not valid JSON": ("a.json", "[\n" + '{"loss": 1},\n' * 100 + "oops]"),
    "it may be cut short": ("a.json", json.dumps({"log_history": records()})[:-2]),
    "remove the comment": ("a.json", "// run 7\n" + json.dumps(records(), indent=1)),
    "line 1 is not valid JSON: remove the comma": ("a.jsonl", '{"loss": 1,}\n'),
    "the limit is 10,000": ("a.csv", "step,loss," + ",".join(f"m{n}" for n in range(MAX_COLUMNS)) + "\n1,2\n"),
    "line 2 is longer than the limit": ("a.csv", "step,loss\n1," + "x" * MAX_RECORD + "\n"),
    "line 1 is longer than the limit": ("a.jsonl", '{"a": "' + "x" * MAX_RECORD),
    "line 1: its JSON is nested deeper": ("a.jsonl", '{"a":' * 101 + "1" + "}" * 101 + "\n"),
    "a.json: its JSON is nested deeper than the limit of 100": ("a.json", "[" * 100_000),
    "more runs than the limit": ("a.csv", "run,loss\n" + "".join(f"r{n},1\n" for n in range(1001))),
    "a.csv: no metrics could be read": ("a.csv", "step,loss\n"),
    "a.log: no metrics could be read": ("a.log", ""),
    "it gave only port": ("a.log", "listening, port=8080\n"),
    'series={"loss": "Value"}': ("focal-loss-test.csv", table("Wall time,Step,Value", "17000{s}.5,{s},{v}")),
}


@pytest.mark.parametrize("expected", REFUSED)
def test_a_file_that_is_refused_says_why(expected):
    with pytest.raises(InputError) as raised:
        check(save(*REFUSED[expected]))
    assert expected in str(raised.value)


def test_a_file_at_the_limits_is_read():
    extra = range(MAX_COLUMNS - 2)
    wide = "step,loss," + ",".join(f"m{n}" for n in extra) + "\n1,2" + ",1" * len(extra) + "\n"
    deep = '{"loss": 1, "a":' + '{"a":' * 99 + "1" + "}" * 100 + "\n"
    assert statuses("a.csv", wide) == statuses("a.jsonl", deep) == {"": "passed"}


def test_a_large_json_file_is_refused_by_its_size():
    with open(save("a.json", "[\n" + "{},\n" * 9), "ab") as file:
        file.truncate(json_document.MAX_BYTES + 1)
    with pytest.raises(InputError, match="use JSON Lines"):
        check("a.json")


def test_what_shows_a_fault_is_a_regression_however_little_else_there_is():
    assert statuses("a.log", "loss=nan\n") == statuses("a.log", table("", "step={s} lr=0.1")) == {"": "regressed"}
    assert statuses("a.log", "score: 3\n", kind="command", asserts="score > 2") == {"": "passed"}


def test_a_file_whose_loss_may_have_been_nan_throughout_is_a_regression():
    assert statuses("a.csv", table("step,loss,lr", "{s},,0.1")) == {"": "regressed"}
    assert statuses("a.jsonl", json_lines(records([None] * 20, lr=0.1))) == {"": "regressed"}
    assert statuses("a.csv", table("step,grad_norm,lr", "{s},{v},0.1")) == {"": "regressed"}


def test_a_loss_in_whole_numbers_may_stand_beside_a_count():
    losses = [round(1000 * loss) for loss in GOOD]
    for row in ("{s},{v},{s}00", "{s},{v},512", "{s},{v},0.{v}"):
        assert statuses("a.csv", table("step,loss,tokens", row, losses)) == {"": "passed"}


def test_a_run_called_sum_is_no_row_of_totals():
    text = table("run,step,loss", "mean,{s},{v}") + table("", "sum,{s},{v}", GOOD[::-1])
    assert statuses("a.csv", text) == {"[run=mean]": "passed", "[run=sum]": "regressed"}


def test_an_open_quote_is_not_parsed_again_for_each_chunk(monkeypatch):
    rows, parsed, source = CsvRows(), [], CsvRows._source
    monkeypatch.setattr(CsvRows, "_source", lambda self: parsed.append(1) or source(self))
    for chunk in (b'1,"a\n', *[b"b\n"] * 50, b'c"'):
        rows.feed(chunk)
        assert rows.take(",") is None
    rows.feed(b",2\n")
    assert rows.take(",") == ["1", "a\n" + "b\n" * 50 + "c", "2"]
    assert len(parsed) < 6


@pytest.mark.parametrize(("name", "text"), [("a.csv", PLAIN), ("a.log", table("", "step {s} loss {v}"))])
def test_text_that_was_appended_to_utf16_is_not_lost_in_silence(name, text):
    assert statuses(name, text.encode("utf-16")) == {"": "passed"}
    with pytest.raises(InputError, match="text in another encoding was appended"):
        check(save(name, text.encode("utf-16") + text.encode()))
