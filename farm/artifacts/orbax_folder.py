"""Checks that Orbax finished writing a folder. Its arrays are read by `job_reader.py`."""

import json
from pathlib import Path

from farm.artifacts.contents import READABLE_SUFFIXES, Contents
from farm.artifacts.tensors import Damaged

UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_INDEX, _ITEM_INDEX, _COMMITTED = "_CHECKPOINT_METADATA", "_METADATA", "commit_success.txt"
_ARRAY_FILES = ("manifest.ocdbt", "ocdbt.process_0", "_sharding")


def has_orbax_files(folder: Path) -> bool:
    return UNFINISHED in folder.name or any((folder / n).exists() for n in (_STEP_INDEX, _ITEM_INDEX, *_ARRAY_FILES))


def is_orbax(path: Path) -> bool:
    """True for one step or one of its items. A manager's folder of steps has the same layout as a step's of items."""
    if not path.is_dir():
        return False
    members = list(path.iterdir())
    holds_items = any(each.is_dir() and has_orbax_files(each) for each in members)
    return has_orbax_files(path) or (holds_items and not any(each.suffix in READABLE_SUFFIXES for each in members))


def half_written(folder: Path) -> str:
    """Returns the evidence, or an empty string."""
    if UNFINISHED in folder.name:
        return "it still has its temporary name"
    if unfinished := next(folder.glob(f"*{UNFINISHED}*"), None):
        return f"{unfinished.name} still has its temporary name"
    if not (folder / _STEP_INDEX).exists():
        return ""
    # Older versions write this marker nowhere on a local disk.
    if not (folder / _COMMITTED).exists() and any(folder.glob(f"*/{_COMMITTED}")):
        return f"it lacks {_COMMITTED}"
    try:
        step = json.loads((folder / _STEP_INDEX).read_bytes())
    except ValueError:
        return f"{_STEP_INDEX} is cut short"
    if not step.get("commit_timestamp_nsecs", True) and not (folder / _COMMITTED).exists():
        return f"{_STEP_INDEX} records no commit"
    handlers = step.get("item_handlers") or {}
    for name, handler in handlers.items() if isinstance(handlers, dict) else [("", handlers)]:
        item = folder / name
        if not item.is_dir() or not any(item.iterdir()):
            return f"it lacks the item {name}"
        if handler.endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")) and not (
            (item / _ITEM_INDEX).exists() or (item / "checkpoint").is_file()
        ):
            return f"it lacks {Path(name, _ITEM_INDEX)}"
    return ""


def read_orbax(folder: Path) -> Contents | None:
    if not is_orbax(folder):
        return None
    if evidence := half_written(folder):
        raise Damaged(f"is half-written ({evidence})")
    if not any(folder.rglob(_ITEM_INDEX)) and not any(each.is_file() for each in folder.rglob("checkpoint")):
        raise Damaged(f"holds no weights (it has no {_ITEM_INDEX})")
    return Contents.unread(folder.name, "that Orbax committed it")
