"""Says where in the user's code something is, and what that code calls an object."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .stage import STAGE

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
_NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__) + os.sep, "<")
# A script may change its folder later, and its command may have changed it before.
_FOLDER = os.getcwd()
_FAR = "../../../"
_MAX_VARIABLES = 2000


@functools.cache
def is_users(file: str) -> bool:
    return not (_PACKAGES.match(file) or file.startswith(_NOT_THE_USERS))


@functools.cache
def short_path(file: str) -> str:
    """A path from the stage's folder, or from site-packages, so that it is the same on every node."""
    if not is_users(file):
        return _PACKAGES.sub("", file)
    file = os.path.join(_FOLDER, file)
    path = os.path.relpath(file, STAGE.get("folder", _FOLDER))
    # A command that goes far from the stage's folder, as to an image's /app, runs code that is not shipped with it.
    return os.path.relpath(file, _FOLDER) if path.startswith(_FAR) else path


def user_frames() -> Iterator[FrameType]:
    """The frames of the user's own code that led here, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def user_line() -> str:
    """The innermost line of the user's own code that led here, as `train.py:31`. Empty if there is none."""
    frame = next(user_frames(), None)
    return f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def mentions(pattern: str) -> bool:
    """True if the pattern is in one of the user's files that led here."""
    files = {frame.f_code.co_filename for frame in user_frames()}
    return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)


def user_variables(outermost_first: bool = False) -> dict[str, Any]:
    """The variables of the user's frames that led here, and the attributes of `self` in them, by name."""
    found: dict[str, Any] = {}
    for frame in list(user_frames())[:: -1 if outermost_first else 1]:
        variables = frame.f_locals
        attributes = getattr(variables.get("self"), "__dict__", {})
        for scope in (variables, attributes, attributes.get("_modules", {}), frame.f_globals):
            for name, value in list(scope.items())[:_MAX_VARIABLES]:
                if name not in ("self", "_"):
                    found.setdefault(name, value)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
            # Before Python 3.13 this is a copy that the frame keeps, which would keep a batch's tensors alive.
            variables.clear()
    return found
