"""Finding and reading JAX checkpoints, as far as that needs no JAX. tests/field reads those that Orbax and Keras write."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest

from farm.artifacts import job_reader
from farm.artifacts.inspection import Inspection
from farm.artifacts.snapshots import JobReader
from farm.model.context import Context, StageInfo
from farm.util.errors import FarmError
from tests.helpers.judging import falling, judge, report, said, steps


def run(script):
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True).stderr


def inspected(write, run=run, **stage):
    """The verdict, and the checkpoint that would be uploaded."""
    inspection = Inspection(Context(stage=StageInfo(**stage)), Path, str, 1)
    write()
    events = inspection.inspect(None, JobReader(Path.cwd(), run))
    return judge([*steps(loss=falling(100)), *events], **stage), inspection.checkpoint


def orbax_step(path, committed=1):
    (Path(path) / "default").mkdir(parents=True)
    index = {"item_handlers": {"default": "StandardCheckpointHandler"}, "commit_timestamp_nsecs": committed}
    Path(path, "_CHECKPOINT_METADATA").write_text(json.dumps(index))
    Path(path, "default/_METADATA").write_text('{"tree_metadata": {}}')


@pytest.mark.parametrize("pattern", ["out", "out/*", "out/100"])
def test_the_highest_orbax_step_is_the_final_checkpoint(pattern):
    orbax_step("out/200")
    orbax_step("out/90.orbax-checkpoint-tmp-3")

    def write():
        for step in (100, 80, 9):
            orbax_step(f"out/{step}")
        os.utime("out/100", (0, 0))

    verdict, final = inspected(write, checkpoint=pattern)
    assert (verdict.status, final) == ("passed", Path("out/100"))


HALF_WRITTEN = {
    "temporary name": lambda: orbax_step("out/100.orbax-checkpoint-tmp"),
    "records no commit": lambda: orbax_step("out/100", committed=None),
    "lacks default/_METADATA": lambda: (
        orbax_step("out/100"),
        os.rename("out/100/default/_METADATA", "out/100/default/d"),
    ),
    "lacks the item default": lambda: (orbax_step("out/100"), os.remove("out/100/default/_METADATA")),
    "lacks commit_success.txt": lambda: (orbax_step("out/100"), Path("out/100/default/commit_success.txt").touch()),
    "is cut short": lambda: (orbax_step("out/100"), os.truncate("out/100/_CHECKPOINT_METADATA", 9)),
}


@pytest.mark.parametrize("pattern", ["out", "out/100"])
@pytest.mark.parametrize("evidence", HALF_WRITTEN)
def test_a_half_written_step_fails_although_an_earlier_one_is_whole(evidence, pattern):
    verdict, _ = inspected(lambda: (orbax_step("out/80"), HALF_WRITTEN[evidence]()), lambda _: "", checkpoint=pattern)
    assert "is half-written" in said(verdict, "checkpoint") and evidence in said(verdict, "checkpoint")


def test_an_empty_last_step_fails():
    verdict, _ = inspected(lambda: (orbax_step("out/80"), os.mkdir("out/100")), lambda _: "", checkpoint="out")
    assert "out/100 holds no weights" in said(verdict, "checkpoint")


def test_a_reader_that_lacks_its_library_is_a_note_and_one_that_crashes_is_an_error(write):
    write("saves", json.dumps({"python": sys.executable}) + "\n")
    write("tensorstore.py", "raise ImportError(name='tensorstore')")
    verdict, _ = inspected(lambda: orbax_step("a/100"), checkpoint="a")
    assert verdict.status == "passed" and "lacks tensorstore" in report(verdict, "checkpoint").note
    assert report(verdict, "weights").status == "not run" and "lacks tensorstore" in report(verdict, "weights").note
    write("tensorstore.py", "raise MemoryError")
    with pytest.raises(FarmError, match="could not be read"):
        inspected(lambda: orbax_step("b/100"), checkpoint="b")


def save_flax(path, **layers):
    def packed(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    Path(path).parent.mkdir(exist_ok=True)
    tree = {"params": {name: {"kernel": packed(np.full((2, 3), value, "float32"))} for name, value in layers.items()}}
    Path(path).write_bytes(msgpack.packb(tree))


def test_the_stages_own_numbered_checkpoints_are_compared():
    save_flax("it's $here/step_1.msgpack", body=7, head=7)

    def write():
        for step in (50, 100):
            save_flax(f"it's $here/step_{step}.msgpack", body=1, head=step)

    verdict, _ = inspected(write, checkpoint="it's $here/step_100.msgpack")
    assert [each.observed for each in verdict.findings] == [["params.body.kernel"]]


@pytest.mark.parametrize("name", ["model_{}", "gpt2-params-{}", "weights.{}-0.{}"])
def test_a_models_numbered_files_are_its_steps(name):
    def write():
        for step in (50, 100):
            save_flax(f"out/{name.format(step, 1000 - step)}.msgpack", body=1, head=step)

    verdict, final = inspected(write, checkpoint="out")
    assert final.stem == name.format(100, 900)
    assert [each.observed for each in verdict.findings] == [["params.body.kernel"]]


def test_a_file_that_is_called_final_comes_after_the_steps():
    def write():
        for number, name in enumerate(("step_50", "step_80", "final", "opt_state")):
            save_flax(f"out/{name}.msgpack", body=number)
            os.utime(f"out/{name}.msgpack", (number, number))

    assert inspected(write, checkpoint="out")[1].name == "final.msgpack"


@pytest.mark.parametrize("name", ["seed{}", "model_fold_{}", "model-{}-of-9"])
def test_other_runs_beside_the_checkpoint_are_not_taken_for_its_earlier_steps(write, name):
    paths = [f"{name.format(n)}.msgpack" for n in (1, 9)]
    write("saves", "".join(json.dumps({"saved": each}) + "\n" for each in paths))
    verdict, _ = inspected(lambda: [save_flax(each, body=1) for each in paths], checkpoint=paths[-1])
    assert (verdict.status, report(verdict, "weights").status) == ("passed", "not run")


@pytest.mark.parametrize("value", [1, np.nan])
def test_each_model_in_a_plain_folder_is_read(value):
    def write():
        save_flax("out/critic.msgpack", body=value)
        save_flax("out/policy.msgpack", body=1)

    verdict, final = inspected(write, checkpoint="out")
    assert final == Path("out") and "not checked" not in report(verdict, "checkpoint").note
    assert [each.observed for each in verdict.findings] == [["critic.msgpack:params.body.kernel"]] * (value != 1)


@pytest.mark.parametrize(
    ("keeps_best", "last_saved", "codes"), [(True, 100, []), (True, 40, ["stale-step"]), (False, 100, ["stale-step"])]
)
def test_a_manager_that_keeps_the_best_steps_may_remove_the_last(write, keeps_best, last_saved, codes):
    write("saves", "".join(json.dumps({"saved": f"out/{step}"}) + "\n" for step in (20, 40, last_saved)))

    def save():
        orbax_step("out/40")
        if keeps_best:
            os.mkdir("out/40/metrics")

    def read(_):
        write("answer.json", json.dumps([{"arrays": {"kernel": job_reader.summarise(np.ones(2))}}]))

    assert [each.code for each in inspected(save, read, checkpoint="out")[0].findings] == codes


def test_values_are_checked_and_compared_with_their_source():
    verdict, _ = inspected(lambda: save_flax("nan.msgpack", body=np.nan), checkpoint="nan.msgpack")
    assert "1 non-finite tensor after step 100: params.body.kernel" in said(verdict, "checkpoint")
    save_flax("source.msgpack", body=1, head=2)
    for name, layers, fault in (
        ("a", {"head": 2}, ""),
        ("b", {"head": 3}, "head.kernel has other"),
        ("c", {}, "lacks"),
    ):
        stage = {"kind": "convert", "checkpoint": f"{name}.msgpack", "source_checkpoint": "source.msgpack"}
        verdict, _ = inspected(lambda name=name, layers=layers: save_flax(f"{name}.msgpack", body=1, **layers), **stage)
        assert fault in said(verdict, "checkpoint") and (verdict.status == "passed") == (not fault)


def test_a_summary_does_not_depend_on_the_blocks_that_it_is_read_in(monkeypatch):
    array = np.random.default_rng(0).normal(size=(50, 8)).astype("float32")
    whole = job_reader.summarise(array)
    monkeypatch.setattr(job_reader, "_BLOCK", 24)
    assert job_reader.summarise(array) == whole | {"norm": pytest.approx(whole["norm"])}
