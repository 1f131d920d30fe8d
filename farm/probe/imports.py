"""Import hooks, which let the probe wait for a framework without importing it."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_callbacks: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Calls `callback(module)` once the job has imported the module, which may be at once."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        _callbacks.setdefault(name, []).append(callback)


def find_with_later_finders(finder: object, name: str, path: Any) -> ModuleSpec | None:
    later = sys.meta_path[next(i for i, each in enumerate(sys.meta_path) if each is finder) + 1 :]
    specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class CallbackFinder:
    """Makes `when_imported` work. It belongs at the front of `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_with_later_finders(self, name, path) if name in _callbacks else None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _CallbackLoader(spec)  # type: ignore[assignment]
        return spec


class _CallbackLoader:
    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, ()):
            callback(module)


class FarmFinder:
    """Makes `import farm` work in an environment that does not have it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
        return importlib.util.spec_from_file_location(name, package) if name == "farm" else None
