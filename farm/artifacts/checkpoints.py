"""Opens a checkpoint: a torch or safetensors file, or a Hugging Face, DeepSpeed or plain folder."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.artifacts.contents import Contents
from farm.artifacts.deepspeed_folder import find_tag_folder, read_deepspeed
from farm.artifacts.safetensors_file import read_safetensors
from farm.artifacts.tensors import Damaged
from farm.artifacts.torch_file import Inert, read_torch_file, tensors_in
from farm.util.text import show_names

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_WEIGHTS_UNDER = ("model", "module", "state_dict", "model_state_dict", "model_state", "net", "weights")
_OPTIMIZER = re.compile(r"optim(?!i[sz]ed|al)|^opt(?![a-z]|[-_]\d+(\.\d+)?[mb])")
_NOT_WEIGHTS = re.compile(
    _OPTIMIZER.pattern
    + r"|schedul|random_state|training_args|loader|(?<![a-z])(rng|(grad)?scaler|callbacks|loops|sampler)"
)
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")
_PERIODIC = re.compile(r"(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+|^\d+$|^\.")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)(.*)")
_RANKED = re.compile(r"(.*(?:rank|shard|rng_state|random_states)[-_]?)(\d+)(\.\w+)")


def read_checkpoint(path: Path, ranks: int = 1) -> Contents:
    try:
        contents = _read_folder(path, ranks) if path.is_dir() else _read_file(path)
    except (OSError, KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        raise Damaged(f"cannot be read ({type(error).__name__}: {error})") from None
    if not contents.weights and not contents.opaque:
        raise Damaged("holds no weights")
    return contents


def _read_file(path: Path) -> Contents:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{" or path.suffix == ".safetensors":
            return Contents(weights=read_safetensors(path))
    loaded = weights = read_torch_file(path)
    under = ""
    while isinstance(weights, dict) and (key := next((k for k in _WEIGHTS_UNDER if _holds(weights.get(k))), None)):
        weights, under = weights[key], under or key
    tensors = tensors_in(weights)
    if weights is loaded and isinstance(loaded, dict):
        tensors = tensors_in({key: value for key, value in loaded.items() if _may_be_weights(str(key))})
    parts = loaded if isinstance(loaded, dict) and weights is not loaded else {}
    beside = tensors_in({key: each for key, each in parts.items() if _may_be_weights(str(key))})
    # Such as an average of the weights. A lone number may be a best score that is still infinite.
    others = {name: each for name, each in beside.items() if each.shape and not name.startswith(f"{under}.")}
    others |= {
        name: each for name, each in tensors_in(loaded).items() if _OPTIMIZER.match(name) and name not in tensors
    }
    step = next((loaded[key] for key in _STEP_KEYS if isinstance(loaded, dict) and key in loaded), None)
    return Contents(weights=tensors, others=others, step=step if type(step) is int else None)


def _holds(value: Any) -> bool:
    return isinstance(value, dict | Inert) and bool(tensors_in(value))


def _may_be_weights(key: str) -> bool:
    return "." in key or not (_NOT_WEIGHTS.search(key) or key.startswith("best"))


def _read_folder(folder: Path, ranks: int) -> Contents:
    if tag := find_tag_folder(folder):
        contents = read_deepspeed(tag)
        if tag == folder or not any(each.suffix == ".safetensors" for each in folder.iterdir()):
            return contents
    if (folder / ".metadata").is_file():
        return _read_distributed(folder)
    files = sorted(each for each in folder.iterdir() if each.is_file())
    _expect_every_shard(files, ranks)
    files = [each for each in files if each.suffix in _SUFFIXES] or [each for each in files if each.name == "model.pkl"]
    parts = [each for each in sorted(folder.iterdir()) if each.is_dir() and not _PERIODIC.search(each.name)]
    nested = [each for part in parts for each in sorted(part.iterdir()) if each.suffix in _SUFFIXES]
    if all(_NOT_WEIGHTS.search(each.name) for each in files):
        files, nested = files + nested, []
    contents = Contents()
    for file in (each for each in nested if not _NOT_WEIGHTS.search(each.name)):
        # Beside a model, a folder may hold anything.
        with suppress(Damaged):
            contents.others |= {f"{file.relative_to(folder)}:{n}": t for n, t in read_checkpoint(file).weights.items()}
    for file in files:
        part = _read_file(file)
        contents.others |= {f"{file.name}:{name}": tensor for name, tensor in part.others.items()}
        if _OPTIMIZER.search(file.name):
            contents.others |= {f"{file.name}:{name}": tensor for name, tensor in part.weights.items()}
        elif not _NOT_WEIGHTS.search(file.name):
            clash = not contents.weights.keys().isdisjoint(part.weights)
            contents.weights |= {f"{file.name}:" * clash + name: tensor for name, tensor in part.weights.items()}
    for index in folder.glob("*.index.json"):
        listed = json.loads(index.read_bytes()).get("weight_map", {})
        if absent := sorted({file for file in listed.values() if not (folder / file).is_file()}):
            raise Damaged(f"lacks the shard {show_names(absent)}, which {index.name} names")
        if absent := [name for name in listed if name not in contents.weights]:
            raise Damaged(f"lacks {show_names(absent)}, which {index.name} names")
    with suppress(OSError, ValueError, KeyError):
        contents.step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    return contents


def _expect_every_shard(files: list[Path], ranks: int) -> None:
    sets: dict[tuple[str, int], set[int]] = {}
    for file in files:
        if numbered := _NUMBERED.fullmatch(file.name):
            sets.setdefault((f"{numbered[1]}*{numbered[4]}", int(numbered[3])), set()).add(int(numbered[2]))
        elif ranked := _RANKED.fullmatch(file.name):
            stated = re.search(r"world_size_(\d+)", file.name)
            count = int(stated[1]) if stated else ranks
            sets.setdefault((f"{ranked[1]}*{ranked[3]}", count), set()).add(int(ranked[2]))
    for (pattern, count), present in sets.items():
        # As in lora_rank8.pt.
        is_a_setting = count == 1 and all(number > 1 and number + 1 not in present for number in present)
        if not is_a_setting and len(present) < max(count, max(present)):
            raise Damaged(f"has only {len(present)} of {max(count, max(present))} shards {pattern}")


def _read_distributed(folder: Path) -> Contents:
    """torch.distributed.checkpoint: every piece that its metadata lists must lie within a file."""
    for place in read_torch_file(folder / ".metadata").state["storage_data"].values():
        file = folder / place.state["relative_path"]
        if not file.is_file() or file.stat().st_size < place.state["offset"] + place.state["length"]:
            raise Damaged(f"lacks all or part of the shard {file.name}")
    return Contents(opaque=True)
