"""Sees the checkpoints that torch and safetensors write."""

from typing import Any

import torch

from .. import saves
from ..imports import when_imported
from ..training import tracker


def _on_save(_: Any, obj: Any, f: Any, *__: Any, **___: Any) -> None:
    # Pickling a tensor calls torch.save on its storage, which is no checkpoint.
    if isinstance(obj, (dict, list, tuple, torch.nn.Module)):
        tracker.note_save(saves.labels_of(obj, f))


def _on_distributed_save(_: Any, state_dict: Any, *__: Any, **options: Any) -> None:
    folder = options.get("checkpoint_id") or getattr(options.get("storage_writer"), "path", "")
    tracker.note_save(saves.labels_of(state_dict, folder))


def _on_safetensors_save(_: Any, tensors: Any, filename: Any, *__: Any, **___: Any) -> None:
    tracker.note_save(saves.labels_of(None, filename))


def attach() -> None:
    # Both names must be the same function, or it could not be pickled for a process that saves in the background.
    saves.HOOK.after(torch.serialization, "save", _on_save)
    torch.save = torch.serialization.save
    when_imported("safetensors.torch", lambda module: saves.HOOK.after(module, "save_file", _on_safetensors_save))
    when_imported("torch.distributed.checkpoint.state_dict_saver", _attach_to_distributed_saves)


def _attach_to_distributed_saves(module: Any) -> None:
    for name in {"save", "async_save"} & set(vars(module)):
        saves.HOOK.after(module, name, _on_distributed_save)
