"""Checks that a `torch.distributed.checkpoint` folder holds every shard that its metadata lists."""

from pathlib import Path

from farm.artifacts.contents import Contents
from farm.artifacts.tensors import Damaged
from farm.artifacts.torch_file import read_torch_file


def read_distributed(folder: Path) -> Contents | None:
    if not (folder / ".metadata").is_file():
        return None
    for shard in read_torch_file(folder / ".metadata").state["storage_data"].values():
        file = folder / shard.state["relative_path"]
        if not file.is_file() or file.stat().st_size < shard.state["offset"] + shard.state["length"]:
            raise Damaged(f"lacks all or part of the shard {file.name}")
    return Contents.unread(folder.name, "that every shard has the length that .metadata lists")
