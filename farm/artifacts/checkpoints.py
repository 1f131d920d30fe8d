"""Opens a checkpoint in whichever format it has.

To add a format, write a function that returns the `Contents` of a path, or None if the path has another format, and
list it in `FILE_FORMATS` or `FOLDER_FORMATS`. It raises `Damaged` for a broken checkpoint. A file's function is also
given the file's first 512 bytes.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

from farm.artifacts.archives import Archive, expect_whole_zip, open_archive
from farm.artifacts.contents import (
    EXPORT_SUFFIXES,
    MODEL_SUFFIXES,
    MUST_BE_FINITE_NAME,
    NOT_WEIGHTS_NAME,
    OPTIMIZER_NAME,
    READABLE_SUFFIXES,
    Contents,
)
from farm.artifacts.deepspeed_folder import read_deepspeed
from farm.artifacts.distributed_folder import is_distributed, read_distributed
from farm.artifacts.gguf_file import read_gguf
from farm.artifacts.megatron_folder import read_megatron
from farm.artifacts.numpy_file import read_numpy
from farm.artifacts.orbax_folder import read_orbax
from farm.artifacts.other_formats import read_hdf5, read_json, read_msgpack, read_pickle, read_protobuf, read_unknown
from farm.artifacts.safetensors_file import read_safetensors_checkpoint
from farm.artifacts.shards import RANK_IN_NAME, expect_whole, join_ranks, name_without_rank
from farm.artifacts.tensors import Array, Damaged, Tensor
from farm.artifacts.torch_checkpoint import read_torch_checkpoint
from farm.artifacts.trainer_folders import Layout, find_layout
from farm.util.text import show_names

FILE_FORMATS = (
    read_safetensors_checkpoint, read_torch_checkpoint, read_numpy, read_hdf5, read_gguf, read_pickle, read_protobuf,
    read_msgpack, read_json,
)  # fmt: skip
FOLDER_FORMATS = (read_orbax, read_deepspeed, read_distributed, read_megatron)
# Settings, logs and tokenizers. A folder or an archive that holds nothing else has no model.
_NOT_A_MODEL = re.compile(
    r"(?<!^model)\.(json|txt)$|\.(jsonl|md|ya?ml|toml|log|out|err|wandb|csv|py|sh|jinja|html|png|jpg|lock|tmp)$"
    r"|tfevents|tokenizer|spiece|sentencepiece|vocab|^[._]|^(checkpoint|latest|LICENSE)$"
)
_PERIODIC_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+|^\d+$|^\.")
_NUMBERED_SHARD = re.compile(r"(.*?)(\d+)-of-(\d+)(.*)")
_RANK_SHARD = re.compile(r"(.*(?:rank|shard|rng_state|random_states)[-_]?)(\d+)(\.\w+)")
_MAX_NESTING = 4


def read_checkpoint(path: Path, ranks: int = 1) -> Contents:
    with _as_damage():
        contents = _read_folder(path, ranks) if path.is_dir() else _read_with_other_ranks(path)
    if not contents.weights and not contents.opaque:
        raise Damaged("holds no weights")
    _expect_every_rank(contents, path if path.is_dir() else path.parent)
    return contents


def _expect_every_rank(contents: Contents, folder: Path) -> None:
    try:
        expect_whole(contents.weights, " (is a rank's file missing, or was it saved under FSDP without gathering?)")
    except Damaged:
        if not RANK_IN_NAME.search(folder.name):
            raise
        contents.opaque = True
        contents.unchecked.append(f"the shards of other ranks (checked: only those in {folder.name})")


def _read_with_other_ranks(path: Path) -> Contents:
    """A glob gives only the newest rank's file, which holds a part of each tensor."""
    contents = _read_file(path)
    if not any(tensor.place for tensor in contents.weights.values()):
        return contents
    files = [each for each in path.parent.iterdir() if name_without_rank(each.name) == name_without_rank(path.name)]
    parts = {each.name: contents if each == path else _read_file(each) for each in sorted(files)}
    join_ranks(parts)
    whole = Contents(step=contents.step)
    for name, part in parts.items():
        whole.weights |= part.weights
        whole.others |= _prefixed(name, part.others)
    return whole


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(f"cannot be read ({error.strerror or 'its data is not valid'})") from None
    except (zipfile.BadZipFile, zlib.error):
        raise Damaged("is damaged or cut short (a zip file in it cannot be unpacked)") from None
    except (KeyError, IndexError, AttributeError, TypeError, ValueError):
        raise Damaged("cannot be read: its index or its metadata lacks what its format requires") from None


def _read_file(path: Path, nesting: int = 0) -> Contents:
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise Damaged(f"is empty ({path.name} has 0 bytes)")
    if head.startswith(b"PK\x03\x04"):
        expect_whole_zip(path)
    for read in FILE_FORMATS:
        if contents := read(path, head):
            return contents
    if nesting < _MAX_NESTING and (archive := open_archive(path, head)):
        return _read_archive(archive, path, nesting + 1)
    return read_unknown(path, head)


def _read_archive(archive: Archive, path: Path, nesting: int) -> Contents:
    parts = {name: _read_file(file, nesting) for name, file in archive.unpacked.items()}
    if path.suffix == ".npz":
        # Its members are tensors, not files. Their names may hold slashes, and words such as `scaler`.
        contents = Contents(opaque=any(part.opaque for part in parts.values()))
        for name, part in parts.items():
            kept = contents.others if OPTIMIZER_NAME.search(name) else contents.weights
            kept |= {name.removesuffix(".npy"): tensor for tensor in part.weights.values()}
            contents.unchecked += part.unchecked
    else:
        contents = _merge(parts)
    rest = [name for name, size in archive.sizes.items() if size and name not in parts and _may_be_a_model(name)]
    if rest and not contents.weights:
        contents.opaque = True
        contents.unchecked.append(f"{show_names(rest)} (checked: nothing more)")
    if contents.unchecked:
        contents.unchecked = [f"{path.name} (checked: {archive.checked}), in its {' and '.join(contents.unchecked)}"]
    for tensors in (contents.weights, contents.others):
        tensors |= {name: replace(each, raw=partial(_unpacked, archive, each)) for name, each in tensors.items()}
    return contents


def _unpacked(archive: Archive, tensor: Tensor) -> Array:
    """Takes the archive only so that its unpacked files last as long as the tensor does."""
    return tensor.raw()


def _may_be_a_model(name: str) -> bool:
    name = PurePath(name).name
    return not _NOT_A_MODEL.search(name) and not NOT_WEIGHTS_NAME.search(name)


def _merge(parts: dict[str, Contents]) -> Contents:
    """Joins the files of one checkpoint. Their names tell the weights from the optimizer's and other state."""
    contents = Contents()
    join_ranks(parts)
    for name, part in parts.items():
        contents.others |= _prefixed(name, part.others)
        if MUST_BE_FINITE_NAME.search(PurePath(name).name):
            contents.others |= _prefixed(name, part.weights)
            contents.unchecked += part.unchecked
        elif not NOT_WEIGHTS_NAME.search(PurePath(name).name):
            names_clash = contents.weights.keys() & part.weights.keys()
            contents.weights |= _prefixed(name, part.weights) if names_clash else part.weights
            contents.opaque = contents.opaque or part.opaque
            contents.unchecked += _with_folder(name, part.unchecked)
    return contents


def _with_folder(name: str, unchecked: list[str]) -> list[str]:
    return [each.replace(PurePath(name).name, name, 1) for each in unchecked]


def _read_folder(folder: Path, ranks: int) -> Contents:
    for read in FOLDER_FORMATS:
        if contents := read(folder):
            return contents
    if (folder / "model_index.json").is_file():
        return _read_pipeline(folder)
    if layout := find_layout(folder):
        return _read_layout(layout, ranks)
    everything = sorted(each for each in folder.iterdir() if each.is_file())
    _expect_every_shard(everything, ranks)
    files = [each for each in everything if each.suffix in READABLE_SUFFIXES]
    files = files or [each for each in everything if each.name == "model.pkl"]
    subfolders = [each for each in sorted(folder.iterdir()) if each.is_dir() and not _PERIODIC_FOLDER.search(each.name)]
    distributed = {each.name: _read_folder(each, 1) for each in subfolders if is_distributed(each)}
    subfolders = [each for each in subfolders if each.name not in distributed]
    nested = [each for part in subfolders for each in sorted(part.iterdir()) if each.suffix in READABLE_SUFFIXES]
    if all(NOT_WEIGHTS_NAME.search(each.name) for each in files):
        for part in subfolders:
            _expect_every_shard([each for each in nested if each.parent == part], 1)
        files, nested = files + nested, []
    contents = _merge({str(file.relative_to(folder)): _read_file(file) for file in files})
    for file in (each for each in nested if not NOT_WEIGHTS_NAME.search(each.name)):
        # A subfolder beside the model may hold anything, so a file there that cannot be read is not a fault.
        with suppress(Damaged), _as_damage():
            contents.others |= _prefixed(file.relative_to(folder), _read_file(file).weights)
    if distributed:
        contents = _with_others(contents, distributed) if contents.weights else _merge({"": contents} | distributed)
        contents.step = next((each.step for each in distributed.values() if each.step), None)
    rest = [each for each in everything if each not in files and _may_be_a_model(each.name)]
    if not contents.weights and not contents.opaque:
        rest += [each for part in subfolders for each in _files_below(part) if each not in files]
        # An empty file with no model's suffix is a marker, such as one that says that saving has finished.
        rest = [each for each in rest if each.stat().st_size or each.suffix in MODEL_SUFFIXES]
        if files or any(each.suffix in READABLE_SUFFIXES for each in folder.glob("*/*")):
            # A torch trainer wrote this folder, so a stray file must not stand in for its missing weights.
            rest = [each for each in rest if each.suffix in EXPORT_SUFFIXES]
        contents = _merge({str(file.relative_to(folder)): _read_file(file) for file in rest})
    else:
        contents.unchecked += [f"{each.name} (not opened)" for each in rest if each.suffix in MODEL_SUFFIXES]
    for index in folder.glob("*.index.json"):
        listed = json.loads(index.read_bytes()).get("weight_map", {})
        if absent := sorted({file for file in listed.values() if not (folder / file).is_file()}):
            raise Damaged(f"lacks the shard {show_names(absent)}, which {index.name} names")
        if not contents.opaque and (absent := [name for name in listed if name not in contents.weights]):
            raise Damaged(f"lacks {show_names(absent)}, which {index.name} names")
    with suppress(OSError, ValueError, KeyError):
        contents.step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    return contents


def _read_layout(layout: Layout, ranks: int) -> Contents:
    contents = _read_folder(layout.model, ranks)
    rest = {}
    for path in layout.rest:
        rest[str(path.relative_to(layout.model.parent))] = _read_folder(path, 1) if path.is_dir() else _read_file(path)
    if critic := rest.get("critic"):
        if not critic.weights and not critic.opaque:
            raise Damaged("holds no weights in critic")
        _expect_every_rank(critic, layout.model.parent)
    contents.step = layout.step or contents.step
    return _with_others(contents, rest)


def _with_others(contents: Contents, parts: dict[str, Contents]) -> Contents:
    for name, part in parts.items():
        contents.others |= _prefixed(name, part.weights | part.others)
        contents.unchecked += part.unchecked
    return contents


def _files_below(folder: Path) -> list[Path]:
    files = (each for each in sorted(folder.rglob("*")) if each.is_file() and _may_be_a_model(each.name))
    return [each for each in files if not any(map(_PERIODIC_FOLDER.search, each.relative_to(folder).parts[:-1]))]


def _read_pipeline(folder: Path) -> Contents:
    """Reads a diffusers pipeline, which has a subfolder for each component that model_index.json lists."""
    parts = {}
    for name, component in sorted(json.loads((folder / "model_index.json").read_bytes()).items()):
        if not isinstance(component, list) or len(component) != 2 or not isinstance(component[0], str):
            continue
        if not (folder / name).is_dir():
            raise Damaged(f"lacks the folder {name}, which model_index.json names")
        # Models have a config.json. Schedulers and tokenizers name their settings differently.
        if (folder / name / "config.json").is_file():
            part = parts[name] = _read_folder(folder / name, 1)
            if not part.weights and not part.opaque:
                raise Damaged(f"holds no weights in {name}, which model_index.json names")
    return _merge(parts)


def _prefixed(file: Path | str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{file}:{name}" if file else name: tensor for name, tensor in tensors.items()}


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
