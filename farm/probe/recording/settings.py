"""Reads the settings of modules, optimizers, loaders and the process, as values that JSON can hold."""

from __future__ import annotations

import enum
import math
import os
import platform
import re
import sys
import types
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from ..models import world_size

NOT_PLAIN = object()
_MAX_TEXT, _MAX_ITEMS, _MAX_SETTINGS = 200, 16, 100
_STEERING = re.compile(r"(PY)?TORCH(?!ELASTIC)|(CUDA|CUBLAS|CUDNN|NCCL|GLOO|OMP|MKL|NVTE|NVIDIA_TF32|ACCELERATE)_")
_NOT_STEERING = re.compile(r"VISIBLE_DEVICES|TOKEN|KEY|SECRET|PASSWORD|_DIR$|_FILE$|COMM_ID")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


def plain_value(value: Any) -> Any:
    if isinstance(value, (enum.Enum, torch.dtype)):
        return str(value).removeprefix("torch.")
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):
        # A secret that was cut short could not be masked.
        return value if len(value) <= _MAX_TEXT else f"a long text ({zlib.crc32(value.encode(errors='replace')):x})"
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, (list, tuple)) and len(value) <= _MAX_ITEMS:
        items = [NOT_PLAIN if isinstance(each, (list, dict)) else plain_value(each) for each in value]
        return NOT_PLAIN if any(each is NOT_PLAIN for each in items) else items
    return value.__name__ if isinstance(value, _FUNCTIONS) else NOT_PLAIN


def plain_settings(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The public entries that are numbers, flags, texts or short lists of them."""
    found = {}
    for name, value in values.items():
        if isinstance(name, str) and name[:1] != "_" and (plain := plain_value(value)) is not NOT_PLAIN:
            found[prefix + name] = plain
            if len(found) == _MAX_SETTINGS:
                break
    return found


def settings_of_config(config: Any) -> dict[str, Any]:
    values = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    found = plain_settings(values, "config.")
    for name, value in values.items():
        if type(value) is dict and len(value) <= _MAX_ITEMS and not str(name).startswith("_"):
            found.update(plain_settings(value, f"config.{name}."))
    return found


def settings_of_group(group: dict[str, Any]) -> dict[str, Any]:
    values = {name: each for name, each in group.items() if name not in ("params", "param_names")}
    return plain_settings(values | {"lr": float(values["lr"])} if torch.is_tensor(values.get("lr")) else values)


def settings_of_scheduler(scheduler: Any) -> dict[str, Any]:
    """With the schedulers that it is made of, and the arguments of its functions, as transformers gives them."""
    found = {"class": type(scheduler).__name__, **plain_settings(vars(scheduler))}
    for function in vars(scheduler).get("lr_lambdas", ())[:1]:
        found["function"] = getattr(getattr(function, "func", function), "__name__", "")
        found.update(plain_settings(getattr(function, "keywords", {})))
    for phase in vars(scheduler).get("_schedule_phases", ())[:1]:
        found["warm-up's end"] = plain_value(phase["end_step"])
    for name in ("milestones", "_milestones"):
        if name in vars(scheduler):
            found["milestones"] = sorted(vars(scheduler)[name])[:_MAX_ITEMS]
    for number, inner in enumerate(vars(scheduler).get("_schedulers", ())):
        found.update({f"{number}.{name}": value for name, value in settings_of_scheduler(inner).items()})
    return {
        name: each
        for name, each in found.items()
        if not name.endswith(("last_epoch", "base_lrs", "best", "lr_lambdas"))
    }


def settings_of_loader(iterator: Any) -> dict[str, Any]:
    """They are read from the iterator, which outlives a loader that the script keeps no name for."""
    dataset = iterator._dataset
    # Accelerate wraps the batch sampler in one of its own.
    batches = getattr(iterator._index_sampler, "batch_sampler", iterator._index_sampler)
    sampler = getattr(batches, "sampler", batches)
    found = {"dataset": type(dataset).__name__, "sampler": type(sampler).__name__}
    for owner, names in ((batches, ("batch_size", "drop_last")), (sampler, ("shuffle", "replacement"))):
        found.update(plain_settings({name: getattr(owner, name) for name in names if hasattr(owner, name)}))
    # A stream may have to be read to be counted.
    if not isinstance(dataset, torch.utils.data.IterableDataset):
        with suppress(TypeError, NotImplementedError):
            return found | {"samples": len(dataset)}
    return found


def autocast() -> str:
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return "off"


def precision() -> dict[str, Any]:
    found = {"the default dtype": plain_value(torch.get_default_dtype())}
    backends: Any = torch.backends
    # torch refuses to give its older flags once a script has set the newer ones.
    if hasattr(backends, "fp32_precision"):
        owners = {"cuda.matmul": backends.cuda.matmul, "cudnn.conv": backends.cudnn.conv}
        owners["mkldnn.matmul"] = backends.mkldnn.matmul
        found.update({f"{name}.fp32_precision (TF32)": each.fp32_precision for name, each in owners.items()})
    else:
        found["the float32 matmul precision (TF32)"] = torch.get_float32_matmul_precision()
        found["cudnn.allow_tf32"] = backends.cudnn.allow_tf32
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        found[f"cuda.matmul.{name}"] = getattr(backends.cuda.matmul, name)
    return found


def environment() -> dict[str, Any]:
    # The job's folder is another in each run.
    command = " ".join(re.sub(r"(^|=)/\S*/", r"\1.../", word) for word in sys.argv)
    found: dict[str, Any] = {"Python": platform.python_version(), "the command": command}
    found["the number of ranks"], found["the number of threads"] = world_size(), torch.get_num_threads()
    found["deterministic algorithms"] = torch.are_deterministic_algorithms_enabled()
    found["cudnn.benchmark"] = torch.backends.cudnn.benchmark
    if torch.cuda.is_initialized():
        found["the GPU"] = torch.cuda.get_device_name()
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would import more of it.
        if "." not in name and type(module).__getattribute__ is types.ModuleType.__getattribute__:
            values = vars(module)
            if isinstance(values.get("__version__"), str) and "-packages" in (values.get("__file__") or ""):
                found[f"package {name}"] = str(values["__version__"])
    variables = (name for name in os.environ if _STEERING.match(name) and not _NOT_STEERING.search(name))
    return plain_settings(found) | plain_settings({f"${name}": os.environ[name] for name in variables})


def random_state() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(b"".join(bytes(each.tolist()) for each in states))
