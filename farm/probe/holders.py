"""Finds the objects that may hold training state by following the script's variables, and names them as it does."""

from __future__ import annotations

import re
import sys
import types
from collections import deque
from typing import Any

import torch

from . import sources

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 5000, 6, 32
_CLOSED = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, bool, float, type(None)),
    *(torch.utils.data.Dataset, torch.utils.data.DataLoader),
)
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def words_of(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


_SCRATCH = words_of(
    "best prev previous old last backup checkpoint ckpt snapshot saved loaded stored collected temp tmp grad grads "
    "cache cached log logs logger logged meter meters metric metrics history loss losses batch"
)


def is_scratch(name: str) -> bool:
    """True for the name of a cache, a record or a temporary copy, which no run is expected to keep."""
    return not _SCRATCH.isdisjoint(words_of(name))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its class, which may run the job's code."""
    return issubclass(type(value), kinds)


def fields_of(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def items_of(value: Any) -> list[tuple[Any, Any]]:
    if is_a(value, dict):
        return list(dict.items(value)) if dict.__len__(value) <= _MAX_OBJECTS else []
    return list(enumerate(value)) if type(value) in (list, tuple) and len(value) <= _MAX_OBJECTS else []


def find() -> list[tuple[str, Any, Any]]:
    """Each object's name, the object and its owner, nearest first. The owner of a script's variable is None.

    A name begins with the outermost variable, so that it is the same from a function that saves and one that trains.
    """
    variables = sources.user_variables(outermost_first=True)
    pending = deque((name, value, None, 0) for name, value in variables.items() if not name.startswith("__"))
    found: list[tuple[str, Any, Any]] = []
    seen: set[int] = set()
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    while pending and len(found) < _MAX_OBJECTS:
        name, value, owner, depth = pending.popleft()
        if is_a(value, _CLOSED) or (id(value) in seen and type(value) is not int):
            continue
        is_learned = type(value) is torch.nn.Parameter or (is_a(value, torch.nn.Module) and "loss" in words_of(name))
        if is_scratch(name.rpartition(".")[2]) and not is_learned:
            continue
        if is_a(value, torch.nn.Module) and "_reductions" in fields_of(value):
            continue  # It is one of torchmetrics' meters.
        seen.add(id(value))
        found.append((name, value, owner))
        if depth < _MAX_DEPTH and not is_a(value, (torch.Tensor, array, int)):
            pending += ((inner, each, holder, depth + 1) for inner, each, holder in _inside(name, value, seen))
    return found


def _inside(name: str, value: Any, seen: set[int]) -> list[tuple[str, Any, Any]]:
    if is_a(value, torch.nn.Module):
        if "_modules" not in fields_of(value):
            return []
        modules = list(torch.nn.Module.named_modules(value))
        seen.update(id(module) for _, module in modules)
        return [
            (joined(name, path, key), each, module)
            for path, module in modules
            for key, each in fields_of(module).items()
            if key not in MODULE_FIELDS and (not path or is_a(each, (torch.Tensor, list, dict)))
        ]
    if items := items_of(value):
        is_plain = len(items) <= _MAX_ITEMS and not is_a(items[0][1], torch.Tensor)
        return [(f"{name}[{key!r}]", each, value) for key, each in items if is_plain and type(key) in (str, int)]
    fields = fields_of(value)
    return [] if "param_groups" in fields else [(f"{name}.{key}", each, value) for key, each in fields.items()]


def joined(*names: str) -> str:
    """A dotted name without the steps that wrappers add."""
    first, *steps = ".".join(filter(None, names)).split(".")
    return ".".join([first, *(each for each in steps if each not in ("module", "_orig_mod", "_fsdp_wrapped_module"))])


def is_batch_norm(module: Any) -> bool:
    is_named_so = re.search("BatchNorm|BatchRenorm|ABN", type(module).__name__)
    return bool(is_named_so) or is_a(module, torch.nn.modules.batchnorm._NormBase)


def is_readable(tensor: Any) -> bool:
    tensor = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
    # The type comes first, since a lazy parameter or a ShardedTensor may refuse any other question.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_quantized:
        return False
    is_plain = tensor.layout is torch.strided and not tensor.is_complex()
    # FSDP frees the memory of a parameter and keeps its shape.
    return is_plain and not tensor.is_nested and tensor.untyped_storage().size() > 0
