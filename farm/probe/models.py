"""Finds the models that optimizers train, and their parameters' names."""

from __future__ import annotations

import gc
import re
import weakref
from typing import Any

import torch

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_module(module: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _built[id(module)] = module


def named_parameters(roots: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    seen = set()
    for number, root in enumerate(roots):
        for name, parameter in root.named_parameters():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                name = _WRAPPERS.sub("", name)
                named[f"{type(root).__name__}{number}.{name}" if name in named else name] = parameter
    return named


def find_roots(held: set[int]) -> list[Any]:
    """The outermost modules that own any of these parameters, by id."""
    roots = _roots_among(list(_built.values()), held)
    if not roots:
        # A model that was copied or unpickled was never built. This search takes a while, so it comes last.
        roots = _roots_among([each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)], held)
    return roots


def _roots_among(modules: list[Any], held: set[int]) -> list[Any]:
    modules = [module for module in modules if "_modules" in vars(module) and "_parameters" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    outermost = (module for module in modules if id(module) not in children)
    return [root for root in outermost if any(id(each) in held for each in torch.nn.Module.parameters(root))]


def replica_group(roots: list[Any]) -> tuple[str, set[int]]:
    """The ranks that DDP keeps equal, and the parameters that it does so for."""
    kind = torch.nn.parallel.DistributedDataParallel
    wrappers = [module for root in roots for module in root.modules() if isinstance(module, kind)]
    if not wrappers:
        return "", set()
    kept = {
        id(parameter)
        for wrapper in wrappers
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore and wrapper.process_group is wrappers[0].process_group
    }
    ranks = torch.distributed.get_process_group_ranks(wrappers[0].process_group)
    return f"{min(ranks)}-{max(ranks)}", kept


def is_sharded(roots: list[Any], parameters: list[Any]) -> bool:
    flat = any(type(module).__name__ == "FullyShardedDataParallel" for root in roots for module in root.modules())
    return flat or any(hasattr(each, "_local_tensor") or hasattr(each, "ds_tensor") for each in parameters)
