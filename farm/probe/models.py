"""Finds the models that optimizers train, and their parameters' names."""

from __future__ import annotations

import gc
import re
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from . import tensors
from .masters import Masters, gradient_of, has_side_gradient

_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass
class Model:
    named: dict[str, Any]
    sharded: bool
    replica_group: str
    """A name for the ranks that a wrapper such as DDP keeps equal. Empty if there is no wrapper."""
    replicated: set[int]
    """The ids of the parameters that replicas must hold alike. Empty if that is all of them."""
    managed: bool = False
    """True if an engine keeps master weights, and takes `.grad` away before the step."""
    roots: list[Any] = field(default_factory=list)
    """Weak references to the outermost modules."""
    masters: Masters | None = None
    """How to reach the master weights and the gradients, if a torch optimizer steps on those of a managed model."""
    outside: dict[str, Any] = field(default_factory=dict)
    """Under torch's DDP, the trainable parameters that no wrapper holds."""

    def __post_init__(self) -> None:
        self.trainable = {name: each for name, each in self.named.items() if each.requires_grad}
        for parameter in self.trainable.values():
            tensors.require_supported(parameter)


def world_size() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def track_modules() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(note_module)
    torch.nn.modules.module.register_module_parameter_registration_hook(note_module)


def note_module(module: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _built[id(module)] = module


def built() -> list[Any]:
    """The living modules that have parameters or parts."""
    return [module for module in _built.values() if "_modules" in vars(module)]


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


def find_model(optimizer: Any, optimizers: list[Any], reached: set[int]) -> Model:
    """Gathers the outermost modules that own any parameter that these optimizers train."""
    roots, masters = _roots_among(list(_built.values()), optimizers, reached)
    if not roots:
        # A model that was copied or unpickled was never built. This search takes a while, so it comes last.
        modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        roots, masters = _roots_among(modules, optimizers, reached)
    named = named_parameters(roots)
    known = {*map(id, named.values()), *masters.stand_for}
    for number, group in enumerate(optimizer.param_groups):
        named.update({f"group{number}.parameter{i}": p for i, p in enumerate(group["params"]) if id(p) not in known})
    named = {name: each for name, each in named.items() if not torch.nn.parameter.is_lazy(each)}
    modules = [module for root in roots for module in root.modules()]
    flat = any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)
    sharded = flat or any(hasattr(each, "_local_tensor") or hasattr(each, "ds_tensor") for each in named.values())
    wrappers = [module for module in modules if isinstance(module, torch.nn.parallel.DistributedDataParallel)]
    replicas = _replica_group(wrappers) if wrappers else _megatron_replica_group(modules)
    model = Model(named, sharded, *replicas, roots=list(map(weakref.ref, roots)))
    if wrappers:
        wrapped = {id(each) for wrapper in wrappers for each in wrapper.parameters()}
        model.outside = {name: each for name, each in model.trainable.items() if id(each) not in wrapped}
    if not model.replica_group:
        # Each rank of a pipeline may build the whole model, and then run only its own stage.
        with_gradients = {id(each) for each in model.trainable.values() if gradient_of(each) is not None}
        model.replicated = masters.held | reached | with_gradients
    if masters.stand_for or any(map(has_side_gradient, model.trainable.values())):
        model.managed, model.masters = True, masters
    return model


def _roots_among(modules: list[Any], optimizers: list[Any], reached: set[int]) -> tuple[list[Any], Masters]:
    modules = [module for module in modules if "_modules" in vars(module) and "_parameters" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    outermost = [module for module in modules if id(module) not in children]
    masters = Masters(outermost, reached, world_size())
    masters.pair(optimizers)
    roots = [root for root in outermost if not masters.held.isdisjoint(map(id, torch.nn.Module.parameters(root)))]
    return roots, masters


def _replica_group(wrappers: list[Any]) -> tuple[str, set[int]]:
    kept = {
        id(parameter)
        for wrapper in wrappers
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore and wrapper.process_group is wrappers[0].process_group
    }
    return name_of_group(wrappers[0].process_group), kept


def _megatron_replica_group(modules: list[Any]) -> tuple[str, set[int]]:
    named_so = (each for each in modules if type(each).__name__ == "DistributedDataParallel")
    wrappers = [each for each in named_so if "dp_cp_group" in vars(each)]
    # Each rank has experts of its own.
    kept = {id(each) for wrapper in wrappers for each in wrapper.parameters() if getattr(each, "allreduce", True)}
    return name_of_group(wrappers[0].dp_cp_group) if wrappers else "", kept


def name_of_group(group: Any) -> str:
    ranks = torch.distributed.get_process_group_ranks(group)
    return f"{min(ranks)}-{max(ranks)}"
