"""Reads Megatron's `--ckpt-format torch`, which has a folder for each tensor-parallel and pipeline rank."""

from itertools import product
from pathlib import Path

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Damaged
from farm.artifacts.torch_checkpoint import contents_of
from farm.artifacts.torch_file import read_torch_file, tensors_in
from farm.util.text import show_names

_MODEL, _OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"


def read_megatron(folder: Path) -> Contents | None:
    is_one_rank = (folder / _MODEL).is_file()
    if not is_one_rank and not any(any(folder.glob(f"mp_rank_*/{name}")) for name in (_MODEL, _OPTIMIZER)):
        return None
    ranks = [folder] if is_one_rank else sorted(folder.glob("mp_rank_*/"))
    contents = Contents()
    for rank in ranks:
        if not (rank / _MODEL).is_file():
            raise Damaged(f"lacks {rank.name}/{_MODEL}")
        saved = read_torch_file(rank / _MODEL)
        part, prefix = contents_of(saved), f"{rank.name}." * (len(ranks) > 1)
        if not part.weights:
            raise Damaged(f"holds no weights in {rank.name}")
        settings = getattr(saved.get("args"), "state", None) or {}
        has_experts = (settings.get("expert_model_parallel_size") or 1) > 1
        if (rank / _OPTIMIZER).is_file():
            part.others |= tensors_in({"distrib_optim": read_torch_file(rank / _OPTIMIZER)})
        elif settings.get("use_distributed_optimizer") and "optimizer" in saved and not has_experts:
            raise Damaged(f"lacks {rank.name}/{_OPTIMIZER}, the state of the distributed optimizer")
        contents.weights |= {prefix + name: tensor for name, tensor in part.weights.items()}
        contents.others |= {prefix + name: tensor for name, tensor in part.others.items()}
        contents.step = part.step
    if not is_one_rank:
        sizes = (settings.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline"))
        _expect_every_rank([rank.name for rank in ranks], *sizes)
    return contents


def _expect_every_rank(present: list[str], tensor_ranks: int, stages: int) -> None:
    """With expert parallelism, the names end in one more number."""
    expected = (
        f"mp_rank_{tensor:02d}" + f"_{stage:03d}" * (stages > 1)
        for tensor, stage in product(range(tensor_ranks), range(stages))
    )
    if absent := [name for name in expected if not any(each.startswith(name) for each in present)]:
        raise Damaged(f"lacks the shard {show_names(absent)}, of {tensor_ranks * stages} model-parallel ranks")
