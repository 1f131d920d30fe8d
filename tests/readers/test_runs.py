"""Files that hold several runs, or whose rows are out of order."""

import json
import random

import pytest

from farm.api import InputError, check
from farm.events import Metrics, Notice, Unreadable
from farm.readers.follower import FileFollower
from tests.readers.samples import FLAT, GOOD, STEPS, json_lines, records, save, statuses, table, verdicts

PAIRS = [f"{good},{flat}" for good, flat in zip(GOOD, FLAT, strict=True)]
LATE = list(range(21, 41))
SLOWER = [round(GOOD[-1] - step / 500, 4) for step in STEPS]


def both(header, first, second, between=""):
    return table(header, first) + table(between, second, FLAT)


def interleaved(header, first, second):
    rows = zip(table("", first).splitlines(True), table("", second, FLAT).splitlines(True), strict=True)
    return f"{header}\n" + "".join(map("".join, rows))


TWO_RUNS = {
    "column.csv": (both("run,step,loss", "test,{s},{v}", "loss,{s},{v}"), "run=test", "run=loss"),
    "interleaved.csv": (interleaved("step,Run ID,loss", "{s},7,{v}", "{s},8,{v}"), "Run ID=7", "Run ID=8"),
    "seeds.csv": (both("model,seed,step,loss", "m,1,{s},{v}", "m,2,{s},{v}"), "seed=1", "seed=2"),
    "any-text.csv": (interleaved("step,loss,optimizer", "{s},{v},adam", "{s},{v},sgd"), "optimizer=adam", "optimizer=sgd"),
    "rates.csv": (interleaved("step,lr,loss", "{s},0.1,{v}", "{s},0.01,{v}"), "lr=0.1", "lr=0.01"),
    "sizes.csv": (interleaved("epoch,batch_size,depth,loss", "{s},32,4,{v}", "{s},64,4,{v}"), "batch_size=32", "batch_size=64"),
    "config.jsonl": (json_lines(each | {"config": {"opt": opt}} for pair in zip(records(), records(FLAT), strict=True) for each, opt in zip(pair, "ab", strict=True)), "config/opt=a", "config/opt=b"),
    "merged-cells.csv": ("run,step,loss\na" + table("", ",{s},{v}") + "b" + table("", ",{s},{v}", FLAT), "run=a", "run=b"),
    "wandb.csv": (table("Step,eval - loss,b - loss", "{s},{v}", PAIRS), "run=eval", "run=b"),
    "mlflow.csv": (both("run_id,key,value,step", "a,loss,{v},{s}", "b,loss,{v},{s}"), "run_id=a", "run_id=b"),
    "no-steps.csv": (both("run,loss", "a,{v}", "b,{v}"), "run=a", "run=b"),
    "appended.csv": (both("step,loss", "{s},{v}", "{s},{v}"), "part=1", "part=2"),
    "epochs.csv": (both("epoch,loss", "{s},{v}", "{s},{v}"), "part=1", "part=2"),
    "headers.csv": (both("loss,lr", "{v},1", "{v},1", "loss,lr"), "part=1", "part=2"),
    "lr-first.csv": (both("step,lr,loss", "{s},1,\n{s},,{v}", "{s},1,\n{s},,{v}"), "part=1", "part=2"),
    "labels.jsonl": (json_lines([{"run": "a"}, *records(), {"run": "b"}, *records(FLAT)]), "run=a", "run=b"),
    "by-key.json": (json.dumps({"test": records(), "b": records(FLAT)}), "run=test", "run=b"),
    "nested.json": (json.dumps([{"run": "a", "history": records()}, {"run": "b", "history": records(FLAT)}]), "run=a", "run=b"),
    "appended.json": (json.dumps({"log_history": records() + records(FLAT)}), "part=1", "part=2"),
}  # fmt: skip


@pytest.mark.parametrize("name", TWO_RUNS)
def test_each_run_is_judged_on_its_own(name):
    text, first, second = TWO_RUNS[name]
    assert [(each.trace.run, each.status, each.trace.loss.values) for each in verdicts(name, text)] == [
        (f"{name}[{first}]", "passed", GOOD),
        (f"{name}[{second}]", "regressed", FLAT),
    ]


def test_a_flat_run_before_a_healthy_one_is_split_off_by_its_header_and_otherwise_mentioned():
    flat = table("step,loss", "{s},{v}", FLAT)
    assert list(statuses("a.csv", flat + table("step,loss", "{s},{v}")).values()) == ["regressed", "passed"]
    assert "if these are several runs" in verdicts("a.csv", flat + table("", "{s},{v}"))[0].notices[0]


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (table("run,step,loss", "a,{s},{v}") + table("", "b,{s},{v}", SLOWER, LATE), "taken as one run"),
        (table("step,loss", "{s},{v}") + table("step,loss", "{s},{v}", SLOWER), "taken as a new epoch"),
        (table("day,step,loss", "mon,{s},{v}") + table("", "tue,{s},{v}", SLOWER), "taken as a new epoch"),
        (table("epoch,seed,step,loss", "0,5,{s},{v}") + table("", "1,6,{s},{v}", SLOWER), None),
        (table("rank,step,loss", "0,{s},{v}", GOOD + SLOWER, STEPS + LATE) + table("", "1,{s},{v}", GOOD + SLOWER, STEPS + LATE), None),
        (table("step,loss", "{s},{v}") + table("step,loss", "{s},{v}", GOOD[15:] + SLOWER, STEPS[15:] + LATE), "go back from 20 to 16 at line 23"),
    ],
    ids=range(6),
)  # fmt: skip
def test_epochs_ranks_and_resumes_are_one_run(text, notice):
    (verdict,) = verdicts("a.csv", text)
    assert (verdict.status, verdict.trace.loss.steps) == ("passed", STEPS + LATE)
    assert [notice in each for each in verdict.notices] == ([True] if notice else [])


@pytest.mark.parametrize(("column", "first", "second"), [("tokens", 8, 8), ("micro", 0, 1), ("time", "{s}.1", "{s}.2")])
def test_values_that_share_a_step_are_said_to_be_averaged(column, first, second):
    (verdict,) = verdicts("a.csv", interleaved(f"step,loss,{column}", f"{{s}},{{v}},{first}", f"{{s}},{{v}},{second}"))
    assert "step 1 has several values of loss" in verdict.notices[0]


@pytest.mark.parametrize("order", [sorted, reversed, lambda rows: random.Random(0).sample(rows, len(rows))])
@pytest.mark.parametrize("header", ["step,loss", "epoch,loss", "run,step,loss"])
def test_rows_out_of_order_are_sorted(order, header):
    rows = table("", "a,{s},{v}\nb,{s},{v}" if "run" in header else "{s},{v}").splitlines(True)
    for verdict in verdicts("a.csv", f"{header}\n" + "".join(order(rows))):
        assert verdict.trace.loss.values == GOOD and "were sorted" in verdict.notices[-1]


def test_a_table_of_runs_is_a_baseline_but_not_the_original_of_a_resume():
    past = save("past.csv", "run,step,loss\n" + "".join(table("", run + ",{s},{v}") for run in "abc"))
    for factor, status in ((1, "passed"), (1.1, "regressed")):
        new = table("step,loss", "{s},{v}", [loss * factor for loss in GOOD])
        assert statuses("new.csv", new, baseline=[past], require_baseline=True) == {"": status}
    with pytest.raises(InputError, match="must hold one run"):
        check("new.csv", resume_of=past)


def test_a_stage_may_not_write_two_runs_to_one_file():
    follower = FileFollower(["a.csv"])
    save("a.csv", TWO_RUNS["column.csv"][0])
    assert "holds the runs 'test' and 'loss'" in follower.close()[-1].message


def test_a_run_that_was_there_before_the_stage_is_not_its_first_epoch():
    earlier = table("run,step,loss", "a,{s},{v}", FLAT)
    follower = FileFollower([save("a.csv", earlier)])
    save("a.csv", earlier + table("", "b,{s},{v}") + "b,total,3\n")
    events = follower.close()
    assert [each.step for each in events if type(each) is Metrics] == STEPS
    assert [type(each) for each in events if isinstance(each, Notice | Unreadable)] == [Notice]
