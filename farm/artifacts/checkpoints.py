"""Opens a checkpoint in whichever format it has.

To add a format, write a function that returns the `Contents` of a path, or None if the path has another format, and
list it in `FILE_FORMATS` or `FOLDER_FORMATS`. It raises `Damaged` for a broken checkpoint.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from farm.artifacts.contents import NOT_WEIGHTS_NAME, OPTIMIZER_NAME, Contents
from farm.artifacts.deepspeed_folder import read_deepspeed
from farm.artifacts.distributed_folder import read_distributed
from farm.artifacts.safetensors_file import read_safetensors_checkpoint
from farm.artifacts.tensors import Damaged, Tensor
from farm.artifacts.torch_checkpoint import read_torch_checkpoint
from farm.util.text import show_names

FILE_FORMATS = (read_safetensors_checkpoint, read_torch_checkpoint)
FOLDER_FORMATS = (read_deepspeed, read_distributed)
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
"""The files that are read in a folder of no particular format, such as a Hugging Face model's."""
_PERIODIC_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+|^\d+$|^\.")
_NUMBERED_SHARD = re.compile(r"(.*?)(\d+)-of-(\d+)(.*)")
_RANK_SHARD = re.compile(r"(.*(?:rank|shard|rng_state|random_states)[-_]?)(\d+)(\.\w+)")


def read_checkpoint(path: Path, ranks: int = 1) -> Contents:
    try:
        contents = _read_folder(path, ranks) if path.is_dir() else _read_file(path)
    except (OSError, KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        raise Damaged(f"cannot be read ({type(error).__name__}: {error})") from None
    if not contents.weights and not contents.opaque:
        raise Damaged("holds no weights")
    return contents


def _read_file(path: Path) -> Contents:
    return next(contents for read in FILE_FORMATS if (contents := read(path)))


def _read_folder(folder: Path, ranks: int) -> Contents:
    for read in FOLDER_FORMATS:
        if contents := read(folder):
            return contents
    files = sorted(each for each in folder.iterdir() if each.is_file())
    _expect_every_shard(files, ranks)
    files = [each for each in files if each.suffix in _SUFFIXES] or [each for each in files if each.name == "model.pkl"]
    subfolders = [each for each in sorted(folder.iterdir()) if each.is_dir() and not _PERIODIC_FOLDER.search(each.name)]
    nested = [each for subfolder in subfolders for each in sorted(subfolder.iterdir()) if each.suffix in _SUFFIXES]
    if all(NOT_WEIGHTS_NAME.search(each.name) for each in files):
        files, nested = files + nested, []
    contents = Contents()
    for file in (each for each in nested if not NOT_WEIGHTS_NAME.search(each.name)):
        # A subfolder beside the model may hold anything, so a file there that cannot be read is not a fault.
        with suppress(Damaged):
            contents.others |= _prefixed(file.relative_to(folder), read_checkpoint(file).weights)
    for file in files:
        part = _read_file(file)
        contents.others |= _prefixed(file.name, part.others)
        if OPTIMIZER_NAME.search(file.name):
            contents.others |= _prefixed(file.name, part.weights)
        elif not NOT_WEIGHTS_NAME.search(file.name):
            names_clash = contents.weights.keys() & part.weights.keys()
            contents.weights |= _prefixed(file.name, part.weights) if names_clash else part.weights
    for index in folder.glob("*.index.json"):
        listed = json.loads(index.read_bytes()).get("weight_map", {})
        if absent := sorted({file for file in listed.values() if not (folder / file).is_file()}):
            raise Damaged(f"lacks the shard {show_names(absent)}, which {index.name} names")
        if absent := [name for name in listed if name not in contents.weights]:
            raise Damaged(f"lacks {show_names(absent)}, which {index.name} names")
    with suppress(OSError, ValueError, KeyError):
        contents.step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    return contents


def _prefixed(file: Path | str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{file}:{name}": tensor for name, tensor in tensors.items()}


def _expect_every_shard(files: list[Path], ranks: int) -> None:
    shards: dict[tuple[str, int], set[int]] = {}
    for file in files:
        if numbered := _NUMBERED_SHARD.fullmatch(file.name):
            shards.setdefault((f"{numbered[1]}*{numbered[4]}", int(numbered[3])), set()).add(int(numbered[2]))
        elif ranked := _RANK_SHARD.fullmatch(file.name):
            world_size = re.search(r"world_size_(\d+)", file.name)
            count = int(world_size[1]) if world_size else ranks
            shards.setdefault((f"{ranked[1]}*{ranked[3]}", count), set()).add(int(ranked[2]))
    for (pattern, count), present in shards.items():
        # The number in lora_rank8.pt is a setting, not a shard.
        is_a_setting = count == 1 and all(number > 1 and number + 1 not in present for number in present)
        if not is_a_setting and len(present) < max(count, *present):
            raise Damaged(f"has only {len(present)} of {max(count, *present)} shards {pattern}")
