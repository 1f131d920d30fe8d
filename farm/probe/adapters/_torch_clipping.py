"""Sees gradient clipping, which gives the norm from before it."""

from __future__ import annotations

from typing import Any

import torch

from .. import loop_calls, tensors
from ..imports import when_imported
from ._torch_compile import publish
from ._torch_steps import CLIP, observer


def _announce_clip(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments with the parameters as a list, since a generator could be read only once."""
    if torch.compiler.is_compiling() or not loop_calls.CLIP.listeners:
        return args
    given = args[0] if args else kwargs.get("parameters", ())
    if isinstance(given, torch.nn.Module):
        parameters: list[Any] = list(given.parameters())
    else:
        parameters = [given] if torch.is_tensor(given) else list(given)
        if args:
            args = (parameters, *args[1:])
        elif "parameters" in kwargs:
            kwargs["parameters"] = parameters
    limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
    publish(loop_calls.CLIP, original.__name__, parameters, limit)
    return args


def _clip_by_norm(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = _announce_clip(original, args, kwargs)
    norm = original(*args, **kwargs)
    if torch.compiler.is_compiling():
        observer.traced_norm = norm
    else:
        CLIP.run(observer.note_clip, norm)
    publish(loop_calls.CLIP_DONE)
    return norm


def _clip_with_norm(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    observer.traced_norm = args[2] if len(args) > 2 else kwargs.get("total_norm")
    args = _announce_clip(original, args, kwargs)
    result = original(*args, **kwargs)
    publish(loop_calls.CLIP_DONE)
    return result


def _clip_by_value(original: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
    _announce_clip(original, (parameters, *args), kwargs)
    if not torch.compiler.is_compiling():
        CLIP.run(lambda: observer.note_clip(tensors.norm([p.grad for p in parameters if p.grad is not None])))
    result = original(parameters, *args, **kwargs)
    publish(loop_calls.CLIP_DONE)
    return result


def _attach_to_clipping() -> None:
    for name, around in (("clip_grad_norm_", _clip_by_norm), ("clip_grad_value_", _clip_by_value)):
        CLIP.wrap(torch.nn.utils.clip_grad, name, around)
        setattr(torch.nn.utils, name, getattr(torch.nn.utils.clip_grad, name))
    if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
        CLIP.wrap(torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm)


def _attach_to_fsdp(module: Any) -> None:
    CLIP.wrap(module, "FullyShardedDataParallel.clip_grad_norm_", _clip_by_norm)


def attach() -> None:
    CLIP.run(_attach_to_clipping)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _attach_to_fsdp)
