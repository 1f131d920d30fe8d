"""Makes a job that runs in a copy of a revision import from that copy, even if the repository is installed."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from .. import channel
from .imports import find_with_later_finders

_TRIAL_FOLDER = re.compile(r"(.*/farm-copies-[^/]*/)[^/]+/")


class _CopyFinder:
    def __init__(self, original: str, copy: str) -> None:
        self._original, self._copy = os.path.realpath(original) + os.sep, os.path.realpath(copy) + os.sep
        self._trial = _TRIAL_FOLDER.match(self._copy)
        # The copy, the interpreter and the farm may all lie inside the repository without being its code.
        farm = os.path.dirname(os.path.dirname(__file__))
        others = {os.path.realpath(each) + os.sep for each in (copy, sys.prefix, sys.base_prefix, farm)}
        self._exempt = tuple(each for each in others if not self._original.startswith(each))

    def in_copy(self, path: str) -> str | None:
        """Returns the copy's version of a path in the repository, or None for any other path."""
        real = os.path.join(os.path.realpath(path), "")
        trial = _TRIAL_FOLDER.match(real)
        if trial and self._trial and trial[1] == self._trial[1]:
            # Another trial's `setup` may have pointed a shared editable install at its own copy.
            return None if trial[0] == self._trial[0] else os.path.normpath(self._trial[0] + real[trial.end() :])
        if not real.startswith(self._original) or real.startswith(self._exempt) or "/site-packages/" in real:
            return None
        return os.path.normpath(self._copy + real[len(self._original) :])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_with_later_finders(self, name, path)
        if spec is None or name.partition(".")[0] in ("farm", "_farm"):
            return spec
        if spec.has_location and spec.origin and (copied := self.in_copy(spec.origin)):
            if os.path.exists(copied):
                return importlib.util.spec_from_file_location(name, copied)
            # At this revision it may be a package where it is a module now, or the other way round.
            folder = os.path.dirname(os.path.dirname(copied) if spec.submodule_search_locations else copied)
            return PathFinder.find_spec(name, [folder]) or spec
        folders = spec.submodule_search_locations or ()
        if not spec.has_location and any(map(self.in_copy, folders)):
            spec.submodule_search_locations = [self.in_copy(each) or each for each in folders]
        return spec

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exec":
            file = getattr(args[0], "co_filename", "")
            if file.startswith(os.sep) and self.in_copy(file):
                self.refuse(file)
        elif event == "import" and args[1] and self.in_copy(args[1]):
            self.refuse(args[1])
        elif event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR):
            self.copy_on_write(os.fsdecode(args[0]), keep=not args[2] & os.O_TRUNC)

    def copy_on_write(self, path: str, keep: bool) -> None:
        """Large data files are links to the user's own, so a job that writes to one gets a file of its own first."""
        if not self._trial or not os.path.islink(path):
            return
        folder, real = os.path.realpath(os.path.dirname(path)), os.path.realpath(path)
        # The farm's links point to the path that they repeat inside the trial's folder.
        if os.path.join(folder, os.path.basename(path)) == self._trial[0] + os.readlink(path).lstrip(os.sep):
            own = f"{path}.{os.getpid()}"
            shutil.copyfile(real if keep else os.devnull, own)
            os.replace(own, path)

    def refuse(self, file: str) -> None:
        if folder := os.environ.get(channel.FOLDER_VARIABLE):
            with open(os.path.join(folder, channel.ISOLATION_ERROR_FILE), "a") as refusal:
                refusal.write(f"the job ran {file}, from the working tree, in place of its revision's own code\n")


def prefer_copy(original: str, copy: str) -> None:
    finder = _CopyFinder(original, copy)
    sys.path[:] = [entry and (finder.in_copy(entry) or entry) for entry in sys.path]
    sys.meta_path.insert(0, finder)
    sys.addaudithook(finder.audit)
