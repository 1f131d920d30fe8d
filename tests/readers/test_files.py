import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.events import Metrics, Unreadable
from farm.judging.replay import judge_file
from farm.model.context import Context
from farm.readers.files import FileReader
from farm.readers.follower import FileFollower
from farm.util.errors import InputError

LOSSES = [2.5, 2.25, 2.125, 1.75, 1.5, 1.25]


def csv(losses, separator=",", head="step{0}loss\n", cell=str):
    return head.format(separator) + "".join(f"{step}{separator}{cell(loss)}\n" for step, loss in enumerate(losses, 1))


def records(losses):
    return [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]


def lines(losses):
    return "".join(json.dumps(record) + "\n" for record in records(losses))


def comma(loss):
    return str(loss).replace(".", ",")


def event_file(losses):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer:
        for step, loss in enumerate(losses, 1):
            writer.add_scalar("loss", loss, step, new_style=step % 2 == 0)
            writer.add_text("note", "text", step)
    from pathlib import Path

    return next(Path("board").iterdir()).read_bytes()


KINDS = {
    "a.csv": csv,
    "no-extension": csv,
    "excel.csv": lambda x: ("\ufeff" + csv(x, ";", "Loss of run 7;\n;\nStep;Loss\n", comma)).replace("\n", "\r\n"),
    "quoted.csv": lambda x: csv(x, cell=lambda loss: f'"{comma(loss)}"'),
    "wide.tsv": lambda x: csv(x, "\t").encode("utf-16"),
    "lightning.csv": lambda x: (
        "epoch,step,loss,val_loss\n" + "".join(f"0,{s},{v},\n0,{s},,9\n" for s, v in enumerate(x, 1))
    ),
    "long.csv": lambda x: "step,tag,value\n" + "".join(f"{s},loss,{v}\n{s},lr,1\n" for s, v in enumerate(x, 1)),
    "a.jsonl": lines,
    "a.jsonl.gz": lambda x: gzip.compress(lines(x).encode()),
    "nested.jsonl": lambda x: "".join(
        json.dumps({"_step": s, "train": {"loss": v}}) + "\n" for s, v in enumerate(x, 1)
    ),
    "trainer_state.json": lambda x: json.dumps({"global_step": 6, "log_history": records(x)}, indent=2),
    "list.json": lambda x: json.dumps(records(x)),
    "golden.json": lambda x: json.dumps({"lm loss": {"values": {"0": "nan", **dict(enumerate(x, 1))}}}, indent=1),
    "events.out.tfevents.1": event_file,
}


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_gives_its_values(tmp_path, name):
    verdict = judge_file(saved(tmp_path, name, KINDS[name](LOSSES)), Context())
    assert (verdict.status, verdict.trace.loss.steps, verdict.trace.loss.values) == (
        "passed",
        [1, 2, 3, 4, 5, 6],
        LOSSES,
    )


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_shows_a_nan_at_its_step(tmp_path, name):
    finding = judge_file(saved(tmp_path, name, KINDS[name]([*LOSSES[:3], math.nan, 1.5])), Context()).findings[0]
    assert (finding.check, finding.step) == ("finite", 4)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ("a.csv", "step,loss\n1,#NUM!\n", "line 2: '#NUM!' under 'loss' is not a number"),
        ("a.csv", "step,loss,loss\n", "two columns"),
        ("a.csv", "1,2\n3,4\n", "no header row"),
        ("a.jsonl", '{"loss": 1}\n{"loss": \n{"loss": 1}\n', "line 2 is not valid JSON"),
        ("a.json", '{\n"log_history": [', "not valid JSON"),
        ("a.gz", gzip.compress(b"loss=1\n" * 99, mtime=0)[:-9], "damaged gzip"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, expected):
    with pytest.raises(InputError, match=expected):
        judge_file(saved(tmp_path, name, content), Context())


def test_two_losses_are_named_and_not_guessed_between(tmp_path):
    verdict = judge_file(saved(tmp_path, "a.csv", "step,box_loss,mask_loss\n1,2,3\n2,1,2\n"), Context())
    assert "could be 'mask_loss'; choose with `series: {loss: NAME}`" in verdict.notices[0]


PIECES = [b"step,loss\n", b"1,2.5\n", b'2,"1,5"\r\n', b'{"step": 1, "loss": NaN}\n', b'"', b"\r", b"\n", b";", b"[", b"{", b"1e999"]  # fmt: skip


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=6), max_size=10).map(b"".join), st.sampled_from(["a.csv", "a.jsonl", "a.json", "a"]))  # fmt: skip
def test_any_split_gives_the_same_events_or_the_same_refusal(data, name):
    def read(size):
        try:
            reader = FileReader(name, data)
            reader.feed(data[:3])
            return repr(
                [event for at in range(3, len(data), size) for event in reader.feed(data[at : at + size])]
                + reader.close()
            )
        except InputError as error:
            return str(error)

    assert read(1) == read(10_000)


def followed(events):
    return [(event.step, event.values) for event in events if isinstance(event, Metrics)]


def test_following_skips_what_was_there_before_and_what_a_rewrite_repeats(tmp_path):
    file = saved(tmp_path, "m.csv", "step,loss\n1,9\n")
    follower = FileFollower([str(tmp_path / "*.csv")])
    assert follower.poll() == []
    file.write_text("step,loss\n1,9\n2,8\n3,")
    assert followed(follower.poll()) == [(2, {"loss": 8})]
    file.write_text("step,val_loss,loss\n2,,8\n3,,7\n3,6,\n")
    assert followed(follower.close()) == [(3, {"loss": 7}), (3, {"val_loss": 6})]


def test_a_stale_file_cannot_stand_in_for_the_stages_metrics(tmp_path):
    (event,) = FileFollower([str(saved(tmp_path, "m.csv", csv(LOSSES)))]).close()
    assert isinstance(event, Unreadable)


def test_each_checkpoints_trainer_state_repeats_the_one_before(tmp_path):
    follower = FileFollower([str(tmp_path / "*.json")], from_step=1)
    saved(tmp_path, "1.json", KINDS["trainer_state.json"](LOSSES[:2]))
    first = followed(follower.poll())
    saved(tmp_path, "2.json", KINDS["trainer_state.json"](LOSSES[:3]))
    assert [step for step, _ in first + followed(follower.close())] == [2, 3]


def test_steps_that_restart_each_epoch_go_on(tmp_path):
    rows = "".join(f"{index // 3},{index % 3 + 1},{loss}\n" for index, loss in enumerate(LOSSES))
    assert judge_file(saved(tmp_path, "a.csv", "epoch,step,loss\n" + rows), Context()).trace.loss.steps == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


def test_a_log_that_only_begins_as_json_lines(tmp_path):
    verdict = judge_file(
        saved(tmp_path, "a.log", lines(LOSSES * 7) + "{'eval_loss': 1}\nstep=43 loss=nan\n"), Context()
    )
    assert (verdict.findings[0].check, verdict.findings[0].step) == ("finite", 43)


@pytest.mark.parametrize("name", ["a.jsonl", "list.json"])
def test_a_null_is_nan_where_such_records_always_had_a_loss(tmp_path, name):
    verdict = judge_file(saved(tmp_path, name, KINDS[name]([*LOSSES[:4], None, 1.0])), Context())
    assert [(finding.check, finding.step) for finding in verdict.findings] == [("finite", 5)]


def test_a_null_is_an_empty_cell_in_an_evaluation_row_or_a_sparse_series(tmp_path):
    evaluated = [*(row | {"eval_loss": None} for row in records(LOSSES)), {"step": 6, "loss": None, "eval_loss": 2}]
    sparse = records([each for loss in LOSSES for each in (loss, None)])
    for rows in (evaluated, sparse):
        verdict = judge_file(saved(tmp_path, "a.json", json.dumps(rows)), Context())
        assert (verdict.status, verdict.trace.loss.values) == ("passed", LOSSES)


def test_a_tables_steps_that_restart_with_no_epoch_go_on_counting(tmp_path):
    second = csv([1.25 - step / 50 for step in range(1, 7)], head="")
    assert judge_file(saved(tmp_path, "a.csv", csv(LOSSES) + second), Context()).last_step == 12


def test_a_null_loss_beside_a_null_perplexity(tmp_path):
    rows = [row | {"ppl": row["loss"]} for row in records([*LOSSES, None])]
    assert judge_file(saved(tmp_path, "a.json", json.dumps(rows)), Context()).findings[0].step == 7
