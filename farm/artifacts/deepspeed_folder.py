"""Reads a DeepSpeed checkpoint: checks that every shard is present, and reassembles ZeRO-3's weights."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Array, Damaged, Tensor
from farm.artifacts.torch_file import read_torch_file, tensors_in
from farm.util.text import decode_text, show_names


def read_deepspeed(folder: Path) -> Contents | None:
    tagged = folder
    if (folder / "latest").is_file():
        tag = decode_text((folder / "latest").read_bytes()).strip()
        tagged = folder / tag
        if not tagged.is_dir():
            raise Damaged(f"has no folder {tag!r}, which its file `latest` names")
    if not any(tagged.glob("*mp_rank_*_states.pt")):
        return None
    contents = _read_shards(tagged)
    # Trainer saves whole weights beside DeepSpeed's shards. The shards must be intact, but those weights are the model.
    return None if tagged != folder and any(folder.glob("*.safetensors")) else contents


def _by_rank(folder: Path, kind: str, mp_rank: int) -> dict[int, Path]:
    matches = (
        re.search(rf"(?:pp_rank_(\d+)_)?mp_rank_0*{mp_rank}_{kind}_states.pt$", each.name) for each in folder.iterdir()
    )
    return {int(match[1] or 0): folder / match.string for match in matches if match}


def _expect_all(files: dict[int, Path], count: int, what: str) -> None:
    if absent := [str(rank) for rank in range(count) if rank not in files]:
        raise Damaged(f"lacks the {what} shard of rank {show_names(absent)}, of {count} ranks")


def _read_shards(folder: Path) -> Contents:
    contents, mp_rank, mp_size = Contents(), 0, 1
    while mp_rank < mp_size:
        model_files, shard_files = _by_rank(folder, "model", mp_rank), _by_rank(folder, "optim", mp_rank)
        _expect_all(model_files, 1, "model")
        model = read_torch_file(model_files[0])
        mp_size = model.get("mp_world_size") or 1
        config = model.get("ds_config") if isinstance(model.get("ds_config"), dict) else {}
        stage = int(config.get("zero_optimization", {}).get("stage", 0))
        shards = [read_torch_file(shard_files[rank]).get("optimizer_state_dict") for rank in sorted(shard_files)]
        counts = (shards[0] or {}).get("partition_count") if shards else None
        ranks = (max(counts) if isinstance(counts, list) else counts) or model.get("dp_world_size") or 1
        if shards or (stage and model.get("param_shapes")):
            _expect_all(shard_files, ranks, "optimizer")
        weights = tensors_in(model.get("module"))
        if "zero_pp_rank" in model_files[0].name and shards:
            _expect_all(model_files, ranks, "model")
            models = [model, *(read_torch_file(model_files[rank]) for rank in range(1, ranks))]
            weights |= _zero3_weights(models, shards)
        prefix = f"mp_rank_{mp_rank}." if mp_size > 1 else ""
        contents.weights |= {prefix + name: tensor for name, tensor in weights.items()}
        contents.others |= tensors_in({f"{prefix}optimizer": shards or model.get("optimizer")})
        contents.step = model.get("global_steps")
        mp_rank += 1
    for layer in sorted(folder.glob("layer_*_states.pt")):
        contents.weights |= tensors_in({layer.stem: read_torch_file(layer)})
    return contents


def _zero3_weights(models: list[Any], shards: list[Any]) -> dict[str, Tensor]:
    """Reassembles ZeRO-3's parameters. Each rank's flat buffer holds an equal, padded slice of each one in turn."""
    weights, offset = {}, 0
    flats = [shard["fp32_flat_groups"] for shard in shards]
    for group in models[0]["param_shapes"]:
        for name, shape in group.items():
            size = math.ceil(math.prod(shape) / len(shards))
            weights[name] = Tensor(shape, flats[0][0].dtype, partial(_join, flats, offset, size, shape), name)
            offset += size
    if any(sum(flat.size for flat in groups) < offset for groups in flats):
        raise Damaged("has an optimizer shard that is too short for the model")
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        pieces = [[model["frozen_param_fragments"][name]] for model in models]
        weights[name] = Tensor(shape, pieces[0][0].dtype, partial(_join, pieces, 0, pieces[0][0].size, shape), name)
    tied = models[0].get("shared_params") or {}
    return weights | {name: weights[source] for name, source in tied.items() if source in weights}


def _join(ranks: list[list[Tensor]], offset: int, size: int, shape: tuple[int, ...]) -> Array:
    slices = []
    for groups in ranks:
        start = offset
        for flat in groups:
            if flat.size and start < flat.size and start + size > 0:
                slices.append(flat.raw().reshape(-1)[max(start, 0) : start + size])
            start -= flat.size
    return np.concatenate(slices)[: math.prod(shape)]
