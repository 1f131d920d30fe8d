"""Import hooks."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def find_with_others(finder: object, name: str, path: Any) -> ModuleSpec | None:
    later = sys.meta_path[next(i for i, each in enumerate(sys.meta_path) if each is finder) + 1 :]
    specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class AfterImport:
    """Tells when one of some modules has been imported."""

    def __init__(self, names: set[str], imported: Callable[[str, Any], None]) -> None:
        self._names, self._imported = names, imported

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_with_others(self, name, path) if name in self._names else None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Telling(spec, self._done)  # type: ignore[assignment]
        return spec

    def _done(self, name: str, module: Any) -> None:
        self._names.discard(name)
        self._imported(name, module)


class _Telling:
    def __init__(self, spec: ModuleSpec, done: Callable[[str, Any], None]) -> None:
        self._spec, self._done = spec, done
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._done(self._spec.name, module)


class FarmAsLastResort:
    """Makes `import farm` work in an environment that does not have it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
        return importlib.util.spec_from_file_location(name, package) if name == "farm" else None
