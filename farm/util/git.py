"""Asks git about the user's repository. Nothing here writes to it."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from farm.util.errors import InputError

_REPOSITORY_OVERRIDES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def git(folder: Path, *arguments: str) -> str:
    # Even `git status` rewrites the index, unless told not to.
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_OVERRIDES} | {
        "GIT_OPTIONAL_LOCKS": "0"
    }
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, env=env, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise InputError("git is not installed") from None
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


def submodule_names(root: Path) -> dict[str, str]:
    """The name of each submodule in a checkout, by its path."""
    names = {}
    with suppress(InputError):
        for entry in git(root, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$").split("\0")[:-1]:
            key, _, path = entry.partition("\n")
            names[path] = key.removeprefix("submodule.").removesuffix(".path")
    return names


def commit_of(folder: Path) -> tuple[str | None, bool]:
    """Returns the current commit, or None outside a repository, and whether tracked files have changed since."""
    with suppress(InputError):
        return git(folder, "rev-parse", "HEAD"), bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    return None, False
