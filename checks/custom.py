"""Loads a user's own check from its source text, which travels with the stage to the monitor."""

import sys
import traceback
from functools import cache
from types import ModuleType
from typing import Any

from farm.checks.base import Check
from farm.util.errors import InputError, did_you_mean

_PREFIX = "farm_own_check_"


@cache
def _load_module(path: str, source: str) -> ModuleType:
    module = ModuleType(f"{_PREFIX}{abs(hash(source))}")
    # Pydantic looks for the source of a Settings class, and takes a module with no file for a built-in one.
    module.__file__ = f"<{path}>"
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} could not be loaded: {type(error).__name__}: {error}") from None
    return module


def load_custom_check(name: str, sources: dict[str, str]) -> type[Check[Any]]:
    path, _, class_name = name.rpartition(":")
    if path not in sources:
        raise InputError(f"{path} was not found; name your own check as path/to/file.py:ClassName")
    members = vars(_load_module(path, sources[path]))
    check = members.get(class_name)
    if check is None:
        raise InputError(f"{path} has no class {class_name!r}{did_you_mean(class_name, members)}")
    if not (isinstance(check, type) and issubclass(check, Check)):
        raise InputError(f"{name} is not a subclass of farm.checks.Check")
    if "name" not in vars(check):
        check.name = class_name
    return check


def line_in_custom_check(error: Exception) -> str:
    """The innermost FILE:LINE of a user's check that the error passed through, or nothing."""
    frames = [
        each
        for each in traceback.walk_tb(error.__traceback__)
        if each[0].f_globals.get("__name__", "").startswith(_PREFIX)
    ]
    return f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""


def describe_broken_check(error: Exception) -> str:
    where = f" at {line}" if (line := line_in_custom_check(error)) else ""
    return f"a check broke{where}, so the stage was not judged: {type(error).__name__}: {error}"
