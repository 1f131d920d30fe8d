"""Finds the way through the folders that large trainers write: to the latest save, and to the model within it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from farm.artifacts.contents import READABLE_SUFFIXES
from farm.artifacts.tensors import Damaged
from farm.util.text import decode_text

# Megatron and verl write the first of these files, and SkyRL the second.
_TRACKERS = ("latest_checkpointed_iteration.txt", "latest_ckpt_global_step.txt")
_RL_STEP = re.compile(r"global_step_(\d+)")
_EXPORT = re.compile(r"model|\.safetensors$")
_RL_FILES = ("data.pt", "trainer_state.pt")


@dataclass
class Layout:
    model: Path
    rest: list[Path]
    """Files and folders that must be whole and finite too, such as a critic or the optimizer's state."""
    step: int | None = None


def find_layout(folder: Path) -> Layout | None:
    """Returns None for a folder that holds its weights itself."""
    names = {each.name for each in folder.iterdir()}
    if own := [name for name in names if name.endswith(READABLE_SUFFIXES) and name not in _RL_FILES]:
        # Other state, such as Megatron Bridge's latest_train_state.pt, must not pass for the model.
        return None if any(map(_EXPORT.search, own)) else _tracked_save(folder, names)
    finders = (_tracked_save, _torchtitan_save, _rl_step, _verl_megatron_role, _lerobot_save, _untracked_saves)
    return next(filter(None, (find(folder, names) for find in finders)), None)


def _present(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _tracked_save(folder: Path, _: set[str]) -> Layout | None:
    for tracker in _present(folder, *_TRACKERS):
        text = decode_text(tracker.read_bytes()).strip()
        if not text.isdecimal() and text != "release":
            raise Damaged(f"has no step in {tracker.name}")
        step = int(text) if text.isdecimal() else None
        saves = _present(folder, *(["release"] if step is None else [f"iter_{step:07d}", f"global_step_{step}"]))
        if not saves:
            raise Damaged(f"has no folder for {text}, which {tracker.name} names")
        return Layout(saves[0], [], step)
    return None


def _untracked_saves(folder: Path, names: set[str]) -> None:
    if names and all(re.fullmatch(r"(iter|global_step)_\d+", name) for name in names):
        raise Damaged(f"has no file such as {_TRACKERS[0]}, which is written last and names the save to load")


def _torchtitan_save(folder: Path, names: set[str]) -> Layout | None:
    steps = {int(found[1]): folder / name for name in names if (found := re.fullmatch(r"step-(\d+)", name))}
    has_other_folders = any(each.is_dir() and each not in steps.values() for each in folder.glob("[!.]*"))
    if not has_other_folders and any(any(each.glob("*.distcp")) for each in steps.values()):
        return Layout(steps[max(steps)], [], max(steps))
    return None


def _rl_step(folder: Path, names: set[str]) -> Layout | None:
    """verl calls the model that it trains the actor, and SkyRL the policy."""
    numbered, models = _RL_STEP.fullmatch(folder.name), _present(folder, "actor", "policy")
    if models and (numbered or "data.pt" in names):
        return Layout(models[0], _present(folder, "critic", *_RL_FILES), int(numbered[1]) if numbered else None)
    if numbered and "data.pt" in names and names <= {"critic", "transfer_queue", *_RL_FILES}:
        raise Damaged(f"has no folder actor or policy in {folder.name}")
    return None


def _verl_megatron_role(folder: Path, names: set[str]) -> Layout | None:
    rest = _present(folder, "optimizer/dist_ckpt", "extra/dist_ckpt")
    return Layout(folder / "model", rest) if "model" in names and (rest or "ckpt_contents.json" in names) else None


def _lerobot_save(folder: Path, names: set[str]) -> Layout | None:
    if "pretrained_model" in names and "training_state" in names:
        file = folder / "training_state/training_step.json"
        if not file.is_file():
            raise Damaged("lacks training_state/training_step.json")
        return Layout(folder / "pretrained_model", [folder / "training_state"], json.loads(file.read_bytes())["step"])
    return Layout(folder / "last", []) if (folder / "last/pretrained_model").is_dir() else None
