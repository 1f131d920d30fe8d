"""Describes the modules that a job trains or calls: their types, settings, code and initial weights."""

from __future__ import annotations

from typing import Any

import torch

from .. import models, sources
from . import code
from .settings import plain_settings, settings_of_config
from .summaries import Summaries

_MAX_MODULES, _MAX_PARAMETERS = 3000, 3000
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OffloadWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}


def wrapped_by(module: Any) -> Any:
    name = _WRAPPERS.get(type(module).__name__)
    return module._modules.get(name) if name else None


def unwrap(module: Any) -> Any:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def settings_of(module: Any) -> dict[str, Any]:
    return plain_settings({name: each for name, each in vars(module).items() if name not in ("training", "forward")})


class ModelTree:
    """Modules are numbered as they are added, and a parameter's key is its module's number and its own name."""

    def __init__(self) -> None:
        self.modules: list[Any] = []
        self.names: list[str] = []
        self.parameters: dict[str, Any] = {}
        self.keys: dict[int, str] = {}
        self.is_cut = False
        self.built_at: dict[int, str] = {}
        self._numbers: dict[int, int] = {}
        self._first_seen: dict[int, tuple[Any, dict[str, Any], dict[str, int]]] = {}
        self._configs: set[int] = set()
        self._kinds: set[str] = set()
        self._summaries = Summaries()
        self._new: list[dict[str, Any]] = []
        self._new_code: dict[str, Any] = {}

    def note_built(self, parent: Any, name: str, module: Any) -> None:
        if len(self.built_at) < 4 * _MAX_MODULES:
            self.built_at[id(module)] = sources.user_line()

    def see(self, module: Any) -> tuple[Any, dict[str, Any], dict[str, int]]:
        """Call this before a module first runs, which may change its buffers and its attributes."""
        if id(module) not in self._first_seen:
            buffers = {name: each for name, each in module._buffers.items() if each is not None}
            summaries = {name: self._summaries.add(each, private=True) for name, each in buffers.items()}
            self._first_seen[id(module)] = module, settings_of(module), summaries
        return self._first_seen[id(module)]

    def number_of(self, module: Any) -> int | None:
        return self._numbers.get(id(unwrap(module)))

    def add(self, called: list[Any], trained: list[Any], held: list[Any]) -> None:
        """Adds the models that these modules are part of, and then those of the `held` parameters that are in none."""
        unknown = [each for each in [*trained, *called] if self.number_of(each) is None]
        if unknown and not self.is_cut:
            parents = {id(child): each for each in models.built() for child in each._modules.values()}
            roots = {id(root): root for root in (unwrap(_top(each, parents)) for each in unknown)}
            own = {id(unwrap(_top(each, parents))) for each in trained}
            names = {id(unwrap(each)): name for name, each in _module_variables()}
            # A model that holds a wrapper comes before the wrapped one.
            for root in roots.values():
                is_main = own == {id(root)} and "" not in self.names
                self._add_root(root, "" if is_main else names.get(id(root), type(root).__name__))
        loose = {f"parameter{n}": each for n, each in enumerate(held) if id(each) not in self.keys}
        if loose and not self.is_cut:
            self._add_row(None, {"name": "optimizer", "parent": None, "type": "Tensor"}, loose)

    def _add_root(self, root: Any, name: str) -> None:
        for number, (other, its_name) in enumerate(zip(self.modules, self.names)):
            # A script may build its loss module anew at each step.
            if its_name == name and type(other) is type(root) and next(root.parameters(), None) is None:
                self._numbers[id(root)] = number
                self.see(root)
                return
        self._add_module(root, f"{name}#{len(self.names)}" if name in self.names else name, None)

    def _add_module(self, module: Any, name: str, parent: int | None) -> None:
        # FSDP keeps a flat parameter on the wrapper or on the module, by version.
        parameters = {**module._parameters, **unwrap(module)._parameters}
        built, module = self.built_at.get(id(module)), unwrap(module)
        if id(module) in self._numbers:
            return
        if len(self.modules) >= _MAX_MODULES or len(self.parameters) >= _MAX_PARAMETERS:
            self.is_cut = True
            return
        _, settings, buffers = self.see(module)
        config = vars(module).get("config")
        if config is not None and id(config) not in self._configs:
            self._configs.add(id(config))
            settings = settings | settings_of_config(config)
        # FSDP2 gives a module a class of its own making.
        kind = next(each for each in type(module).__mro__ if not each.__name__.startswith("FSDP"))
        if kind.__name__ not in self._kinds and not code.is_torchs(kind):
            self._kinds.add(kind.__name__)
            self._new_code[kind.__name__] = code.functions_of(kind, "forward", getattr(kind, "forward", None), module)
        row = {"name": name, "parent": parent, "type": kind.__name__}
        extras = {"settings": settings, "buffers": buffers, "built": built}
        number = self._add_row(module, row | {key: each for key, each in extras.items() if each}, parameters)
        for own_name, child in module._modules.items():
            if child is not None:
                self._add_module(child, f"{name}.{own_name}" if name else own_name, number)

    def _add_row(self, module: Any, row: dict[str, Any], parameters: dict[str, Any]) -> int:
        number = self._numbers[id(module)] = len(self.modules)
        self.modules.append(module)
        self.names.append(row["name"])
        for name, parameter in parameters.items():
            if parameter is None:
                continue
            if id(parameter) in self.keys:
                row.setdefault("tied", {})[name] = self.keys[id(parameter)]
                continue
            key = self.keys[id(parameter)] = f"{number}.{name}"
            self.parameters[key] = parameter
            row.setdefault("weights", {})[name] = self._summaries.add(parameter, private=True)
            if not parameter.requires_grad:
                row.setdefault("frozen", []).append(name)
        self._new.append(row)
        return number

    def take_new(self) -> dict[str, Any]:
        """The modules and the code that have been added since the last call. This waits for the device."""
        table = self._summaries.read() if self._new else []
        for row in self._new:
            for key in {"weights", "buffers"} & set(row):
                row[key] = {name: table[place] for name, place in row[key].items()}
        taken = {"modules": self._new, "code": self._new_code}
        self._new, self._new_code = [], {}
        return taken

    def changed_settings(self) -> dict[str, dict[str, Any]]:
        """By module number, the settings that are no longer what they were before the module first ran."""
        changed = {}
        for number, module in enumerate(self.modules):
            if module is not None:
                first, now = self.see(module)[1], settings_of(module)
                if own := {name: each for name, each in now.items() if first.get(name, each) != each}:
                    changed[str(number)] = own
        return changed


def _top(module: Any, parents: dict[int, Any]) -> Any:
    seen = set()
    while id(module) in parents and id(module) not in seen:
        seen.add(id(module))
        module = parents[id(module)]
    return module


def _module_variables() -> list[tuple[str, Any]]:
    """The innermost frame's names come last, so that they win."""
    variables = reversed(sources.user_variables().items())
    return [(name, each) for name, each in variables if issubclass(type(each), torch.nn.Module) and _is_built(each)]


def _is_built(module: Any) -> bool:
    return "_modules" in vars(module)
