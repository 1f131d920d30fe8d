import gzip
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from farm.api import InputError, check
from farm.events import Metrics
from farm.readers.follower import FileFollower
from tests.readers.samples import FLAT, GOOD, STEPS, save, statuses, verdicts


def written(folder, losses=GOOD):
    writer = EventFileWriter(folder)
    for step, loss in enumerate(losses, 1):
        writer.add_event(Event(step=step, summary=Summary(value=[Summary.Value(tag="loss", simple_value=loss)])))
    writer.close()
    return max(Path(folder).iterdir())


def test_each_folder_is_a_run_except_those_of_one_runs_training_and_validation():
    written("board/a/train"), written("board/a/validation", FLAT), written("board/test", FLAT)
    first, second = check("board").jobs
    assert (first.name, first.status, first.stages[0].series["eval_loss"]) == ("board[run=a]", "passed", "eval/loss")
    assert (second.name, second.status) == ("board[run=test]", "regressed")


def test_a_growing_file_is_followed_from_where_the_stage_found_it():
    data, start = written("board").read_bytes(), len(written("short", GOOD[:5]).read_bytes())
    follower, events = FileFollower([save("live.tfevents", data[:start])]), []
    with open("live.tfevents", "ab", buffering=0) as file:
        for at in range(start, len(data), 17):
            file.write(data[at : at + 17])
            events += follower.poll()
    assert [(type(each), each.step) for each in events] == [(Metrics, step) for step in STEPS[5:]]
    assert follower.close() == []


def test_a_compressed_a_cut_and_a_damaged_file():
    data = written("board").read_bytes()
    assert statuses("a.tfevents.gz", gzip.compress(data)) == {"": "passed"}
    (cut,) = verdicts("a.tfevents", data[:-3])
    assert cut.last_step == 19 and "cut short" in cut.notices[0]
    with pytest.raises(InputError, match="damaged TensorBoard file"):
        check(save("a.tfevents", data[:-50] + bytes([data[-50] ^ 1]) + data[-49:]))


def megatron_board(folder):
    writer = EventFileWriter(folder)
    for step, loss in enumerate(GOOD, 1):
        values = {"learning-rate": 1e-4, "batch-size": 64, "lm loss": loss, "loss-scale": 1, "grad-norm": loss / 2}
        values |= {"lm loss validation": loss} if step % 10 == 0 else {}
        for tag, value in values.items():
            for name, at in ((tag, step), (f"{tag} vs samples", 64 * step), (f"{tag} vs tokens", 4096 * step)):
                writer.add_event(Event(step=at, summary=Summary(value=[Summary.Value(tag=name, simple_value=value)])))
    writer.close()


@pytest.mark.parametrize(
    "strides",
    [
        {"lm loss": 1, "lm loss vs gigaflos (without embeddings)": 900},
        {"train/loss": 1, "Train/Samples/train_loss": 64, "Train/Samples/lr": 64},
        {"Train/Samples/train_loss": 64, "Train/Samples/lr": 64},
    ],
)
def test_other_axes_do_not_hide_an_early_end(strides):
    writer = EventFileWriter("board")
    for step, loss in enumerate(GOOD, 1):
        for tag, stride in strides.items():
            value = Summary.Value(tag=tag, simple_value=loss)
            writer.add_event(Event(step=stride * step, summary=Summary(value=[value])))
    writer.close()
    (stage,) = check("board", steps=100).jobs[0].stages
    assert (stage.last_step, stage.findings[0].code) == (STEPS[-1], "ended-early")


def test_megatrons_copies_against_samples_are_not_steps():
    follower = FileFollower(["board"])
    megatron_board("board")
    assert max(each.step for each in follower.close()) == STEPS[-1]
    (stage,) = check("board", steps=STEPS[-1]).jobs[0].stages
    assert (stage.status, stage.last_step) == ("passed", STEPS[-1])
    assert (stage.series["loss"], stage.series["eval_loss"]) == ("lm loss", "lm loss validation")
    assert check("board", steps=100).jobs[0].stages[0].findings[0].code == "ended-early"
