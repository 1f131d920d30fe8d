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


def shared_steps(curves, header="step,loss", row="{s},{v}", shuffled=False):
    """Each step has a row from each curve, whose position is {n}."""
    chance, lines = random.Random(0), [header]
    for step, values in enumerate(zip(*curves, strict=True), 1):
        values = chance.sample(values, len(values)) if shuffled else values
        lines += [row.format(s=step, v=value, n=position) for position, value in enumerate(values)]
    return "\n".join(lines) + "\n"


def noisy(level, noise, count, steps=200):
    chance = random.Random(0)
    return [[level(step / steps) + chance.gauss(0, noise(step / steps)) for step in range(steps)] for _ in range(count)]


def complaints_of_a_stage(text):
    follower = FileFollower(["live.csv"])
    save("live.csv", text[: len(text) // 2])
    events = follower.poll()
    with open("live.csv", "a") as file:
        file.write(text[len(text) // 2 :])
    return [each.message for each in events + follower.close() if isinstance(each, Unreadable)]


UNNAMED_RUNS = {
    "flat": shared_steps([GOOD, FLAT]),
    "any order": shared_steps([GOOD, FLAT], shuffled=True),
    "crossing": shared_steps([[2] * 20, GOOD]),
    "diverges late": shared_steps([GOOD, [*GOOD[:16], 3, 3.1, 3.2, 3.3]]),
    "one of four": shared_steps([GOOD, GOOD, FLAT, GOOD], "step,loss,n", "{s},{v},{n}"),
    "a clock": shared_steps([GOOD, FLAT], "step,loss,time", "{s},{v},{s}.{n}"),
    "epochs": shared_steps([GOOD, FLAT], "epoch,loss"),
    "long and noisy": shared_steps(noisy(lambda x: 3 - x, lambda x: 0.3, 1, 2500) + noisy(lambda x: 3, lambda x: 0.2, 1, 2500)),
}  # fmt: skip
ONE_RUN = {
    "noisy micro-batches": shared_steps(noisy(lambda x: 2 - x / 4, lambda x: 0.4, 8)),
    "growing spread": shared_steps(noisy(lambda x: 3 - x, lambda x: x, 16)),
    "an easier shard": shared_steps([GOOD, [loss / 3 for loss in GOOD]], "step,loss,micro", "{s},{v},{n}"),
    "ranks in any order": shared_steps([GOOD, [loss + 0.5 for loss in GOOD]], shuffled=True),
    "named ranks": shared_steps([GOOD, FLAT], "step,loss,rank", "{s},{v},{n}"),
    "flagged micro-batches": shared_steps([GOOD, FLAT], "step,loss,sync", "{s},{v},{n}"),
    "a pipeline": shared_steps([[-1] * 20, GOOD]),
}


@pytest.mark.parametrize("name", UNNAMED_RUNS)
def test_a_good_run_is_not_averaged_with_a_bad_one_that_nothing_names(name):
    with pytest.raises(InputError, match=r"a\.csv: .* separate curves: one goes from .* add a column `run`"):
        check(save("a.csv", UNNAMED_RUNS[name]))
    (complaint,) = complaints_of_a_stage(UNNAMED_RUNS[name])
    assert "separate curves" in complaint


@pytest.mark.parametrize("name", ONE_RUN)
def test_the_micro_batches_and_ranks_of_one_run_are_averaged(name):
    (verdict,) = verdicts("a.csv", ONE_RUN[name])
    assert verdict.status == "passed" and not complaints_of_a_stage(ONE_RUN[name])
    assert ("has several values of loss" in str(verdict.notices)) == (not name.startswith(("named", "flagged")))


def test_a_stage_does_not_average_the_runs_that_only_a_setting_tells_apart():
    assert "separate curves" in complaints_of_a_stage(TWO_RUNS["rates.csv"][0])[0]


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
