"""Makes a revision's copy win over the repository that it was made from, an editable install included."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from .. import channel
from .imports import find_with_others


class _Redirect:
    def __init__(self, original: str, copy: str) -> None:
        self._original, self._copy = os.path.realpath(original) + os.sep, os.path.realpath(copy) + os.sep
        # The copy, the interpreter and the farm may all lie inside the repository without being its code.
        farm = os.path.dirname(os.path.dirname(__file__))
        others = {os.path.realpath(each) + os.sep for each in (copy, sys.prefix, sys.base_prefix, farm)}
        self._exempt = tuple(each for each in others if not self._original.startswith(each))

    def twin(self, path: str) -> str | None:
        """Where a path of the original lies in the copy."""
        real = os.path.join(os.path.realpath(path), "")
        siblings = os.path.dirname(self._copy[:-1]) + os.sep
        if os.path.basename(siblings[:-1]).startswith("farm-copies-") and real.startswith(siblings):
            # Another trial's `setup` may have pointed a shared editable install at its own copy.
            inside = real[len(siblings) :].partition(os.sep)[2]
            return None if real.startswith(self._copy) else os.path.normpath(self._copy + inside)
        if not real.startswith(self._original) or real.startswith(self._exempt) or "/site-packages/" in real:
            return None
        return os.path.normpath(self._copy + real[len(self._original) :])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_with_others(self, name, path)
        if spec is None or name.partition(".")[0] in ("farm", "_farm"):
            return spec
        if spec.has_location and spec.origin and (twin := self.twin(spec.origin)):
            if os.path.exists(twin):
                return importlib.util.spec_from_file_location(name, twin)
            # At this revision it may be a package where it is a module now, or the other way round.
            folder = os.path.dirname(os.path.dirname(twin) if spec.submodule_search_locations else twin)
            return PathFinder.find_spec(name, [folder]) or spec
        if not spec.has_location and any(map(self.twin, spec.submodule_search_locations or ())):
            spec.submodule_search_locations = [
                self.twin(each) or each for each in spec.submodule_search_locations or ()
            ]
        return spec

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "")
            if file.startswith(os.sep) and self.twin(file):
                self.refuse(file)
        elif event == "import" and arguments[1] and self.twin(arguments[1]):
            self.refuse(arguments[1])

    def refuse(self, file: str) -> None:
        if folder := os.environ.get(channel.FOLDER_VARIABLE):
            with open(os.path.join(folder, channel.REFUSAL), "a") as refusal:
                refusal.write(f"the job ran {file}, from the working tree, in place of its revision's own code\n")


def prefer_copy(original: str, copy: str) -> None:
    redirect = _Redirect(original, copy)
    sys.path[:] = [entry and (redirect.twin(entry) or entry) for entry in sys.path]
    sys.meta_path.insert(0, redirect)
    sys.addaudithook(redirect.audit)
