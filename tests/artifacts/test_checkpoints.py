import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.artifacts.inspecting import inspected
from tests.helpers.judging import said


def weights(**changes):
    torch.manual_seed(0)
    return {"a.weight": torch.randn(4, 3), "a.bias": torch.randn(4).bfloat16(), "count": torch.tensor(3)} | changes


def problems(write, path="out", ranks=1, **stage):
    return said(inspected(write, ranks=ranks, kind="convert", checkpoint=path, **stage), "checkpoint")


def sharded(tensors):
    Path("out").mkdir()
    files = {name: f"model-0000{index}-of-0000{len(tensors)}.safetensors" for index, name in enumerate(tensors, 1)}
    for name, file in files.items():
        save_file({name: tensors[name]}, f"out/{file}")
    Path("out/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


SAVERS = {
    "torch": lambda tensors: torch.save(tensors, "out"),
    "legacy": lambda tensors: torch.save({"state_dict": tensors}, "out", _use_new_zipfile_serialization=False),
    "nested": lambda tensors: torch.save({"model": tensors, "best": torch.tensor(torch.inf), "args": Path()}, "out"),
    "safetensors": lambda tensors: save_file(tensors, "out"),
    "sharded": sharded,
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
class TestEachFormat:
    def test_a_sound_one_equals_its_source(self, save):
        torch.save({"module": weights(**{"a.weight": weights()["a.weight"].T.contiguous().T})}, "source")
        assert problems(lambda: save(weights()), source_checkpoint="source") == ""

    def test_empty_and_non_finite_tensors_are_named(self, save):
        assert "1 empty tensor: b" in problems(lambda: save(weights(b=torch.empty(0))))

    def test_nan_in_bfloat16(self, save):
        assert "1 non-finite tensor: b" in problems(lambda: save(weights(b=torch.tensor([1, torch.nan]).bfloat16())))

    def test_cut_short(self, save):
        def write():
            save(weights())
            file = min(Path("out").glob("*-of-*"), default=Path("out"))
            os.truncate(file, file.stat().st_size - 4)

        assert "damaged or cut short" in problems(write)


def test_absent_stale_and_without_a_shard():
    assert "does not exist" in problems(lambda: None)
    assert "only 2 of 3 shards" in problems(lambda: (sharded(weights()), min(Path("out").iterdir()).unlink()))
    assert "has not changed" in problems(lambda: None)


def test_a_ranks_file_is_missing():
    assert "only 1 of 2 shards" in problems(
        lambda: (Path("out").mkdir(), torch.save(weights(), "out/rank0.pt")), ranks=2
    )


def test_a_folder_with_only_periodic_checkpoints_has_no_final_one():
    assert "holds no weights" in problems(
        lambda: (Path("out/checkpoint-5").mkdir(parents=True), torch.save(weights(), "out/checkpoint-5/m.pt"))
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"a.weight": torch.zeros(4, 3)}, "a.weight has 0 at [0, 0]"), ({"a.weight": torch.zeros(3, 4)}, "has shape [3, 4]"), ({"b": torch.ones(1)}, "it adds b")],
)  # fmt: skip
def test_a_conversion_that_differs(changes, expected):
    torch.save(weights(), "source")
    assert expected in problems(lambda: save_file(weights(**changes), "out"), source_checkpoint="source")


def test_a_conversion_may_cast_and_drop_a_tied_copy_but_no_other():
    source = weights()
    torch.save({f"module.{name}": each for name, each in (source | {"tied": source["a.weight"]}).items()}, "source")
    half = source | {"a.weight": source["a.weight"].half()}
    assert problems(lambda: save_file(half, "out"), source_checkpoint="source") == ""
    del half["count"]
    assert "it lacks count" in problems(lambda: save_file(half, "out2"), "out2", source_checkpoint="source")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickled_code_is_never_run():
    assert problems(lambda: torch.save({"model": weights(), "trap": Trap()}, "out")) == ""
    assert not Path("sprung").exists()


def test_a_whole_module_and_a_distributed_checkpoint():
    import torch.distributed.checkpoint as distributed

    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.save(module.state_dict(), "source")
    assert problems(lambda: torch.save(module, "out"), source_checkpoint="source") == ""
    assert problems(lambda: distributed.save(weights(), checkpoint_id="whole", no_dist=True), "whole") == ""
    assert "shard" in problems(lambda: next(Path("whole").glob("*.distcp")).unlink(), "whole")


def saving(files):
    def write():
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            torch.save(content, name)

    return write


BESIDE = {
    "ema": lambda x: {"out": {"model": weights(), "ema": x}},
    "resampler": lambda x: {"out": {"encoder": weights(), "resampler": x}},
    "upsampler": lambda x: {"out/model.pt": weights(), "out/upsampler.pt": x},
    "vae": lambda x: {"out/model.pt": weights(), "out/vae/model.pt": x},
    "config": lambda x: {"out": {"model": {"width": 4}, "state_dict": x}},
    "opt": lambda x: {"out/opt-125m.pt": x},
    "pkl": lambda x: {"out/model.pkl": x},
    "lora": lambda x: {"out/lora_rank8.pt": x},
}


@pytest.mark.parametrize("layout", BESIDE)
@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_every_model_in_a_checkpoint_is_read_whatever_its_name(layout, value):
    found = problems(saving(BESIDE[layout]({"w": torch.tensor([value, 2.0])})))
    assert ("1 non-finite tensor" in found) == bool(found) == (value != 1.0)
