"""Sharded checkpoints, narrow dtypes, and the folders that Megatron, verl, SkyRL, torchtitan and LeRobot write."""

import argparse
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from farm.artifacts.checkpoints import read_checkpoint
from tests.artifacts.inspecting import inspected
from tests.helpers.judging import said

pytestmark = pytest.mark.filterwarnings("ignore")
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NAN = torch.nan


def weights(spoilt=False):
    """The head has one row, so it leaves every rank but the first an empty shard."""
    torch.manual_seed(0)
    tensors = {"body.weight": torch.randn(8, 6), "head.weight": torch.randn(1, 6), "head.bias": torch.randn(1)}
    if spoilt:
        tensors["body.weight"][-1, -1] = NAN
    return tensors


def problems(path="out", source=None):
    """What `checkpoint` says of files that are already written."""
    Path(path).rename("hidden")
    verdict = inspected(lambda: Path("hidden").rename(path), kind="convert", checkpoint=path, source_checkpoint=source)
    return said(verdict, "checkpoint") + "".join(each.message for each in verdict.warnings)


def save(content, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (save_file if name.endswith(".safetensors") else torch.save)(content, name)


@contextmanager
def as_rank(rank, ranks):
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def save_each_rank(tensors, name, mesh=(2,), placements=None):
    for rank in range(ranks := int(np.prod(mesh))):
        with as_rank(rank, ranks):
            devices = init_device_mesh("cpu", mesh)
            split = {key: distribute_tensor(each, devices, placements or [Shard(0)], src_data_rank=None) for key, each in tensors.items()}  # fmt: skip
            save(split | {"steps": torch.tensor(3)}, name.format(rank))


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_every_8_bit_float_is_read_as_torch_reads_it(dtype, name):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    save({"w": every}, name)
    np.testing.assert_array_equal(next(read_checkpoint(Path(name)).weights["w"].chunks()), every.float().numpy())
    assert "1 non-finite tensor: w" in problems(name)
    save({"w": every.view(torch.uint8)[every.float().isfinite()].view(every.dtype)}, name)
    assert problems(name) == ""


def test_a_cast_to_8_bits_may_round_and_no_more():
    save(weights(), "source")
    save({name: each.to(torch.float8_e4m3fn) for name, each in weights().items()}, "out")
    assert problems(source="source") == ""
    save({name: (1.2 * each).to(torch.float8_e4m3fn) for name, each in weights().items()}, "out")
    assert "differs from its source" in problems(source="source")


class Quantized(torch.Tensor):
    """Holds its values in attributes, as the tensors of torchao and Transformer Engine do."""

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        tensor.qdata = values.to(torch.float8_e4m3fn)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_the_values_inside_a_quantized_tensor_are_read():
    save(weights() | {"q": Quantized(torch.ones(2))}, "out")
    assert problems() == ""
    save(weights() | {"q": Quantized(torch.full((2,), NAN))}, "out")
    assert "1 non-finite tensor: q.qdata" in problems()


def test_4_bit_floats_are_whole_and_equal_their_source():
    packed = {"w": torch.arange(256, dtype=torch.uint8).reshape(8, 32).view(torch.float4_e2m1fn_x2)}
    save(packed, "source"), save(packed, "out.safetensors")
    assert problems("out.safetensors", "source") == ""
    Path("out.safetensors").write_bytes(Path("out.safetensors").read_bytes()[:-1])
    assert "cut short" in problems("out.safetensors")


def test_6_bit_floats():
    header = json.dumps({"w": {"dtype": "F6_E3M2", "shape": [2, 2], "data_offsets": [0, 3]}}).encode()
    Path("out").write_bytes(len(header).to_bytes(8, "little") + header + b"abc")
    assert problems() == ""


LAYOUTS = {
    "bare": lambda model, state: model,
    "nested": lambda model, state: {"model": model, "optimizer": state, "step": 7, "best": torch.tensor(torch.inf)},
    "tutorial": lambda model, state: {"app": {"model": model, "optim": state}},
    "composer": lambda model, state: {"state": {"model": model, "optimizers": state}, "rng": [torch.get_rng_state()]},
    "torchtitan": lambda model, state: model | {"optimizer": state, "train_state": {"step": 7}, "dataloader": {"dp_rank_0": b"x"}},
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_distributed_checkpoint_is_read_and_compared(layout):
    def write(model, moment=1.0):
        state = {"state": {"body.weight": {"exp_avg": torch.tensor([moment])}}, "param_groups": [{"lr": 0.1}]}
        dcp.save(LAYOUTS[layout](model, state), checkpoint_id="dcp", no_dist=True)

    write(weights())
    assert read_checkpoint(Path("dcp")).step == (7 if layout in ("nested", "torchtitan") else None)
    dcp_to_torch_save("dcp", "whole.pt"), save(weights(), "out.safetensors")
    assert problems("dcp") == problems("whole.pt", "dcp") == problems("out.safetensors", "dcp") == ""
    save(weights() | {"head.bias": torch.zeros(1)}, "out.safetensors")
    assert "head.bias has 0" in problems("out.safetensors", "dcp")
    write(weights(spoilt=True))
    assert "1 non-finite tensor: body.weight" in problems("dcp")
    if layout != "bare":
        write(weights(), NAN)
        assert "exp_avg" in problems("dcp")


def test_a_distributed_checkpoint_that_is_unfinished_or_overwritten():
    dcp.save(weights(), checkpoint_id="out", no_dist=True)
    shard = next(Path("out").glob("*.distcp"))
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "is not what torch wrote" in problems()
    dcp.save(weights(), checkpoint_id="out", no_dist=True)
    Path("out/.metadata").unlink()
    assert "lacks out/.metadata" in problems()


def test_a_conversion_may_drop_a_tied_matrix_of_a_distributed_checkpoint_but_no_other():
    tied = weights() | {"zeros": torch.zeros(2, 2), "more_zeros": torch.zeros(2, 2)}
    dcp.save(tied | {"output.weight": tied["body.weight"]}, checkpoint_id="dcp", no_dist=True)
    save(tied, "out")
    assert problems(source="dcp") == ""
    save(weights() | {"zeros": tied["zeros"]}, "out")
    assert "it lacks more_zeros;" in problems(source="dcp")


def test_the_shards_of_a_distributed_checkpoint_are_joined():
    for rank in range(2):
        with as_rank(rank, 2):
            mesh = init_device_mesh("cpu", (2,))
            split = {name: distribute_tensor(each, mesh, [Shard(each.ndim - 1)], src_data_rank=None) for name, each in weights().items()}  # fmt: skip
            dcp.save(split, checkpoint_id="dcp", use_collectives=False)
    save(weights(), "out")
    assert problems(source="dcp") == ""
    Path("dcp/__1.metadata").unlink()
    assert "only some of the shards of body.weight" in problems("dcp")


MESHES = {
    "fsdp": ((3,), [Shard(0)]),
    "hybrid": ((2, 2), [Replicate(), Shard(0)]),
    "replicas last": ((2, 2), [Shard(0), Replicate()]),
}


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_the_ranks_files_of_fsdp2_are_one_model(mesh):
    save_each_rank(weights(), "ranks/model_rank{}.pt", *mesh)
    save(weights() | {"steps": torch.tensor(3)}, "out")
    assert problems("ranks") == problems("ranks/model_rank2.pt") == problems(source="ranks") == ""
    save_each_rank(weights(spoilt=True), "ranks/model_rank{}.pt", *mesh)
    assert "1 non-finite tensor: body.weight" in problems("ranks")


def test_fsdp2_within_tensor_parallelism():
    whole = torch.arange(16.0).reshape(8, 2)
    for rank in range(4):
        with as_rank(rank, 4):
            local = whole.chunk(2)[rank % 2].chunk(2)[rank // 2].clone()
            placements = [_StridedShard(0, split_factor=2), Shard(0)]
            save({"w": DTensor.from_local(local, init_device_mesh("cpu", (2, 2)), placements)}, f"ranks/{rank}.pt")
    save({"w": whole}, "out")
    assert problems(source="ranks") == ""


def test_the_sharded_tensors_of_fsdp1():
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    for rank in range(2):
        with as_rank(rank, 2):
            spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
            save(
                {"w": sharded_tensor.full(spec, (4, 2), rank), "b": sharded_tensor.ones(spec, 1)},
                f"ranks/rank{rank}.pt",
            )
    save({"w": torch.tensor([[0.0, 0], [0, 0], [1, 1], [1, 1]]), "b": torch.ones(1)}, "out")
    assert problems("ranks") == problems(source="ranks") == ""


def test_one_ranks_share_is_not_a_checkpoint():
    save_each_rank(weights(), "out/model_rank{}.pt")
    Path("out/model_rank1.pt").unlink()
    assert "only some of the shards of body.weight" in problems()
    shutil.move("out/model_rank0.pt", "model.pt")
    assert "saved under FSDP without gathering" in problems("model.pt")


def test_a_plain_shard_may_be_empty_unless_it_is_on_every_rank():
    save(weights(), "out/rank0.pt"), save(weights() | {"head.bias": torch.empty(0)}, "out/rank1.pt")
    assert problems() == ""
    save(weights() | {"head.bias": torch.empty(0)}, "out/rank0.pt")
    assert "empty tensor" in problems()


def megatron_torch(model):
    args = argparse.Namespace(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2, use_distributed_optimizer=True
    )
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        state = {
            "args": args,
            "iteration": 20,
            "model": model | {"fc._extra_state": None},
            "optimizer": {"param_groups": []},
        }
        save(
            state | {"rng_state": [{"torch": torch.get_rng_state()}]},
            f"out/iter_0000020/mp_rank_{rank}/model_optim_rng.pt",
        )
        save({0: {"exp_avg": torch.ones(4)}}, f"out/iter_0000020/mp_rank_{rank}/distrib_optim.pt")
    Path("out/latest_checkpointed_iteration.txt").write_text("20")
    return "out/iter_0000020"


def megatron_torch_dist(model):
    bucket = (
        "chained_0.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0"
    )
    state = model | {f"{bucket}.exp_avg": torch.ones(64), f"{bucket}.param": torch.full((8,), NAN)}
    state |= {"common_state/shard_0_1": [{"iteration": 20}], "fc._extra_state/shard_0_2": [torch.empty(0)]}
    dcp.save(
        state, checkpoint_id="out/iter_0000020", no_dist=True, planner=dcp.DefaultSavePlanner(flatten_state_dict=False)
    )
    Path("out/latest_checkpointed_iteration.txt").write_text("20")
    return "out/iter_0000020"


def megatron_bridge(model):
    save({"step": torch.tensor(20)}, "out/latest_train_state.pt")
    return megatron_torch_dist(model)


def rl_step(model, role="actor", tracker="latest_checkpointed_iteration.txt"):
    for name, tensors in ((role, model), ("critic", weights())):
        save_each_rank(tensors, f"out/global_step_20/{name}/model_world_size_2_rank_{{}}.pt")
        for rank in range(2):
            save(
                {"state": {0: {"exp_avg": torch.ones(1 - rank)}}},
                f"out/global_step_20/{name}/optim_world_size_2_rank_{rank}.pt",
            )
            save({"cpu": torch.get_rng_state()}, f"out/global_step_20/{name}/extra_state_world_size_2_rank_{rank}.pt")
    save({"generator": torch.get_rng_state()}, "out/global_step_20/data.pt")
    Path("out", tracker).write_text("20")
    return "out/global_step_20"


def verl_on_megatron(model):
    save(model, "out/global_step_20/actor/model/huggingface/model.safetensors")
    dcp.save({"optimizer.m": torch.ones(2)}, checkpoint_id="out/global_step_20/actor/optimizer/dist_ckpt", no_dist=True)
    Path("out/latest_checkpointed_iteration.txt").write_text("20")
    return "out/global_step_20"


def torchtitan(model):
    dcp.save(weights(), checkpoint_id="out/step-3", no_dist=True)
    Path("out/config.toml").touch()
    dcp.save(model | {"train_state": {"step": 20}}, checkpoint_id="out/step-20", no_dist=True)
    return "out/step-20"


def lerobot(model):
    save(model, "out/000020/pretrained_model/model.safetensors")
    save(
        {"mean": torch.ones(2)},
        "out/000020/pretrained_model/policy_preprocessor_step_3_normalizer_processor.safetensors",
    )
    save({"exp_avg": torch.ones(2)}, "out/000020/training_state/optimizer_state.safetensors")
    Path("out/000020/training_state/training_step.json").write_text('{"step": 20}')
    Path("out/last").symlink_to("000020")
    return "out/last"


def skyrl(model):
    return rl_step(model, "policy", "latest_ckpt_global_step.txt")


TRAINERS = [megatron_torch, megatron_torch_dist, megatron_bridge, rl_step, skyrl, verl_on_megatron, torchtitan, lerobot]


@pytest.mark.parametrize("write", TRAINERS)
def test_a_trainers_folder_and_its_latest_save(write):
    latest = write(weights())
    for path in ("out", latest):
        contents = read_checkpoint(Path(path))
        assert (contents.step, contents.unchecked) == (20, [])
        assert {name.rpartition("_001.")[2].rpartition("_000.")[2] for name in contents.weights} - {"steps"} == set(
            weights()
        )
    assert problems() == ""
    shutil.rmtree("out")
    write(weights(spoilt=True))
    assert "non-finite" in problems()


@pytest.mark.parametrize(
    ("write", "lost", "expected"),
    [
        (megatron_torch, "iter_0000020", "has no folder for 20, which latest_checkpointed_iteration.txt names"),
        (megatron_torch, "*/mp_rank_01_001", "lacks the shard mp_rank_01_001"),
        (megatron_torch, "*/mp_rank_01_000/model*", "lacks mp_rank_01_000/model_optim_rng.pt"),
        (megatron_torch, "*/mp_rank_00_000/distrib*", "the state of the distributed optimizer"),
        (megatron_torch, "latest*", "has no file such as latest_checkpointed_iteration.txt"),
        (megatron_torch_dist, "*/*.distcp", "lacks all or part of the shard"),
        (rl_step, "*/actor", "has no folder actor or policy"),
        (rl_step, "*/actor/model*", "holds no weights"),
        (rl_step, "*/actor/optim*1.pt", "only 1 of 2 shards"),
        (skyrl, "*/critic/model*1.pt", "only 1 of 2 shards"),
        (skyrl, "*/critic/model*", "holds no weights in critic"),
        (verl_on_megatron, "*/actor/optimizer/*/*.distcp", "lacks all or part of the shard"),
        (torchtitan, "step-20/.metadata", "lacks step-20/.metadata"),
        (lerobot, "000020/*/model.safetensors", "holds no weights"),
    ],
)
def test_a_trainers_folder_that_lacks_a_part(write, lost, expected):
    write(weights())
    for path in list(Path("out").glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert expected in problems()


def test_the_ranks_safetensors_of_a_distributed_checkpoint_are_joined():
    Path("out").mkdir()
    for rank in (1, 2):
        part = {name: each[4 * rank - 4 : 4 * rank] for name, each in weights().items()}
        starts = {name: [min(4 * rank - 4, len(each)), 0][: each.dim()] for name, each in weights().items()}
        notes = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": at} for name, at in starts.items()})}
        save_file(part, f"out/shard-0000{rank}-model-00001-of-00001.safetensors", notes)
    save(weights(), "merged")
    assert problems() == problems("merged", "out") == ""
    next(Path("out").glob("shard-00001*")).unlink()
    assert "has only some of the shards of" in problems()


def test_accelerates_folder_of_distributed_checkpoints():
    dcp.save({"model": weights()}, checkpoint_id="out/pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": {"exp_avg": torch.ones(1)}}, checkpoint_id="out/optimizer_0", no_dist=True)
    save(weights(), "merged")
    assert problems() == problems("merged", "out") == ""
    dcp.save({"optimizer": {"exp_avg": torch.tensor([NAN])}}, checkpoint_id="out/optimizer_0", no_dist=True)
    assert "non-finite tensor: optimizer_0:optimizer.exp_avg" in problems()
