"""Finds the weights, the optimizer's state and the step in a file that `torch.save` wrote."""

import zipfile
from pathlib import Path
from typing import Any

from farm.artifacts.contents import NOT_WEIGHTS_NAME, OPTIMIZER_NAME, Contents
from farm.artifacts.tensors import Tensor, cut_short
from farm.artifacts.torch_file import Placeholder, UnknownLayout, is_torch_file, read_torch_file, tensors_in

_WEIGHT_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state", "net", "weights")
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")


def read_torch_checkpoint(path: Path, head: bytes) -> Contents | None:
    if not is_torch_file(path, head):
        return None
    try:
        contents = contents_of(read_torch_file(path))
    except UnknownLayout:
        if not head.startswith(b"PK"):
            raise
        return _unread_zip(path)
    if not contents.weights and head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            # A frozen TorchScript module keeps its weights as constants of its code.
            if any("/constants/" in name for name in archive.namelist()):
                return _unread_zip(path)
    return contents


def _unread_zip(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise cut_short(path, f"{member} fails its checksum")
    return Contents.unread(path.name, "the zip's checksums")


def contents_of(saved: Any) -> Contents:
    if not isinstance(saved, dict):
        return Contents(weights=tensors_in(saved))
    if not _weights_key(saved):
        # torch's tutorials for distributed checkpoints put everything under "app", and Composer all but its RNG.
        keys = [key for key, value in saved.items() if _may_be_weights(str(key)) and tensors_in(value)]
        if len(keys) == 1 and isinstance(inner := saved[keys[0]], dict) and _weights_key(inner):
            saved = {key: value for key, value in saved.items() if key != keys[0]} | inner
    models = tensors_in({key: value for key, value in saved.items() if _may_be_weights(str(key))})
    contents = Contents(weights=models)
    if key := _weights_key(saved):
        contents.weights = _weights_in(saved[key])
        # Further models, such as an EMA. Scalars are left out, since a best score may still be infinite.
        contents.others = {name: each for name, each in models.items() if each.shape and not name.startswith(f"{key}.")}
    for name, tensor in tensors_in(saved).items():
        if OPTIMIZER_NAME.match(name) and name not in contents.weights:
            contents.others[name] = tensor
    # torchtitan keeps its step under `train_state`.
    counters = saved | saved["train_state"] if isinstance(saved.get("train_state"), dict) else saved
    step = next((counters[key] for key in _STEP_KEYS if key in counters), None)
    contents.step = step if type(step) is int else None
    return contents


def _weights_key(saved: dict[Any, Any]) -> str | None:
    nested = (key for key in _WEIGHT_KEYS if isinstance(saved.get(key), dict | Placeholder))
    return next((key for key in nested if tensors_in(saved[key])), None)


def _weights_in(value: Any) -> dict[str, Tensor]:
    while isinstance(value, dict) and (key := _weights_key(value)):
        value = value[key]
    return tensors_in(value)


def _may_be_weights(key: str) -> bool:
    return "." in key or not (NOT_WEIGHTS_NAME.search(key) or key.startswith("best"))
