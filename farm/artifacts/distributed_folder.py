"""Reads a `torch.distributed.checkpoint` folder. Its shard files are rows of small files that `torch.save` wrote."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from farm.artifacts.contents import Contents
from farm.artifacts.shards import expect_whole, joined
from farm.artifacts.tensors import Damaged, Place, Tensor, cut_short
from farm.artifacts.torch_checkpoint import contents_of
from farm.artifacts.torch_file import UnknownLayout, read_torch_file, tensors_in

_MEGATRON_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")
_MEGATRON_OBJECT = re.compile(r"/shard_[\d.]*_[\d.]*$")
# Megatron aligns each parameter in its optimizer's buckets to this many values, and saves the gaps uninitialised.
_MEGATRON_ALIGNMENT = 64


def is_distributed(folder: Path) -> bool:
    return (folder / ".metadata").is_file() or any(folder.glob("*.distcp"))


def read_distributed(folder: Path) -> Contents | None:
    if not is_distributed(folder):
        return None
    # With `use_collectives=False`, each rank writes metadata of its own.
    files = list(folder.glob(".metadata")) or sorted(folder.glob("__*.metadata"))
    if not files:
        raise Damaged(f"lacks {folder.name}/.metadata, which is written last, once every shard is saved")
    listings = [read_torch_file(file).state for file in files]
    for stored in (each.state for listing in listings for each in listing["storage_data"].values()):
        file = folder / stored["relative_path"]
        if not file.is_file() or file.stat().st_size < stored["offset"] + stored["length"]:
            raise Damaged(f"lacks all or part of the shard {file.name}")
    try:
        items = _read_items(folder, listings)
    except UnknownLayout:
        return Contents.unread(folder.name, "that every shard has the length that .metadata lists")
    expect_whole({name: each for name, each in items.items() if isinstance(each, Tensor)})
    common = _take_megatron_state(folder, items)
    paths = {name: path for listing in listings for name, path in (listing.get("planner_data") or {}).items()}
    contents = contents_of(_nested(items, paths))
    for file in () if contents.weights else sorted(folder.glob("adapter_*.pt")):
        # SkyRL saves a LoRA adapter beside a checkpoint that holds only the optimizer.
        contents.weights |= tensors_in({file.stem: read_torch_file(file)})
    contents.others |= common.others
    contents.step = common.step or contents.step
    return contents


def _read_items(folder: Path, listings: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns each tensor and each other value by its flattened name."""
    items: dict[str, Any] = {}
    shards: dict[str, list[Tensor]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for listing in listings:
        entries = {name: each.state for name, each in listing["state_dict_metadata"].items() if each.state}
        shapes |= {name: entry["size"] for name, entry in entries.items()}
        for index, stored in listing["storage_data"].items():
            name = index.state["fqn"]
            if name not in entries:
                # A planner of the job's own may write such a value in any way.
                with suppress(UnknownLayout):
                    items[name] = _read_item(folder, stored.state)
                continue
            shard = _read_item(folder, stored.state)
            if not isinstance(shard, Tensor):
                raise UnknownLayout
            shards.setdefault(name, []).append(replace(shard, place=Place(shapes[name], index.state["offset"])))
    nothing = [Tensor.of(np.empty(0))]
    # Tied weights are saved once under each name, so nothing shows which they are.
    return items | {name: replace(joined(shapes[name], shards.get(name, nothing)), identity=None) for name in shapes}


def _read_item(folder: Path, stored: dict[str, Any]) -> Any:
    path = folder / stored["relative_path"]
    with path.open("rb") as file:
        file.seek(stored["offset"])
        head = file.read(16)
    if stored.get("transform_descriptors") or head[8:10] == b'{"':
        # It is compressed, or in the safetensors format.
        raise UnknownLayout
    if not head.startswith((b"PK", b"\x80")):
        raise cut_short(path, f"what it has at byte {stored['offset']:,} is not what torch wrote")
    return read_torch_file(path, stored["offset"], stored["length"])


def _take_megatron_state(folder: Path, items: dict[str, Any]) -> Contents:
    """Removes what is not the model. Megatron's names are flat, and its step is in a state that all ranks share."""
    state = contents_of(read_torch_file(folder / "common.pt")) if (folder / "common.pt").is_file() else Contents()
    for name, item in list(items.items()):
        if name.startswith("common_state/"):
            state.step = contents_of(item[0]).step
        if _MEGATRON_OPTIMIZER.match(name):
            if isinstance(item, Tensor) and ".bucket_idx_" in name:
                item = replace(item, shards=tuple(x for x in item.shards or () if x.size >= _MEGATRON_ALIGNMENT))
            state.others |= tensors_in({name: item})
        if _MEGATRON_OPTIMIZER.match(name) or _MEGATRON_OBJECT.search(name):
            del items[name]
    return state


def _nested(items: dict[str, Any], paths: dict[str, tuple[str | int, ...]]) -> dict[Any, Any]:
    """Rebuilds the state dict that was saved, so that its tensors have the names that a torch file would give them."""
    saved: dict[Any, Any] = {}
    for name, item in items.items():
        *parents, key = paths.get(name, (name,))
        level = saved
        for parent in parents:
            level = level.setdefault(parent, {})
        level[key] = item
    return saved
