"""Reads the user's repository, and makes clean copies of its revisions."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from farm.util.errors import InputError
from farm.util.git import git, submodule_names


class Repository:
    def __init__(self, folder: Path) -> None:
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
        except InputError as error:
            raise InputError(f"{folder} is not in a git repository ({error})") from None
        self.subfolder = folder.resolve().relative_to(self.root)

    def _shallow_advice(self) -> str:
        shallow = git(self.root, "rev-parse", "--is-shallow-repository") == "true"
        return "; this is a shallow clone, so run `git fetch --unshallow` (in CI: fetch-depth: 0)" * shallow

    def resolve(self, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except InputError:
            raise InputError(f"{self.root} has no commit {revision!r}{self._shallow_advice()}") from None

    def has(self, revision: str) -> bool:
        with suppress(InputError):
            return bool(self.resolve(revision))
        return False

    def between(self, good: str, bad: str) -> dict[str, list[str]]:
        """Each commit that `bad` has and `good` lacks, with its parents. Parents come first."""
        if good == bad:
            raise InputError(f"the good and the bad revision are the same commit, {good[:10]}")
        if git(self.root, "rev-list", "-1", good, f"^{bad}"):
            advice = self._shallow_advice() or "; swap them, or take their merge base for good"
            raise InputError(f"the good commit {good[:10]} is not an ancestor of the bad one, {bad[:10]}{advice}")
        lines = git(self.root, "rev-list", "--topo-order", "--reverse", "--parents", bad, f"^{good}").splitlines()
        parents = {commit: others for commit, *others in map(str.split, lines)}
        if not all(parents.values()) and (advice := self._shallow_advice()):
            raise InputError(f"the history between {good[:10]} and {bad[:10]} is cut short{advice}")
        return parents

    def describe(self, commit: str) -> str:
        return git(self.root, "show", "--no-patch", "--no-show-signature", "--format=%h %s", commit)

    def first_parent(self, commit: str) -> str | None:
        return next(iter(git(self.root, "rev-list", "-1", "--parents", commit).split()[1:]), None)

    def copy(self, commit: str, target: Path) -> None:
        _copy(self.root, commit, target)

    def copy_working_tree(self, target: Path, is_code: Callable[[Path], bool]) -> None:
        """Copies HEAD with the uncommitted changes, and with the new code that git does not ignore."""
        _copy(self.root, "HEAD", target)
        _copy_changes(self.root, target, is_code)


def _copy_changes(source: Path, target: Path, is_code: Callable[[Path], bool]) -> None:
    changed = git(source, "diff-index", "-z", "--name-only", "HEAD").split("\0")
    new = git(source, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    for name in filter(None, [*changed, *(name for name in new if is_code(source / name))]):
        old, copy = source / name, target / name
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            copy.unlink()
        if (old / ".git").exists() and not old.is_symlink():
            _copy(old, "HEAD", copy)
            _copy_changes(old, copy, is_code)
        elif old.is_symlink() or old.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old, copy, follow_symlinks=False)


def _copy(source: Path, commit: str, target: Path) -> None:
    """Makes a clone that shares the source's objects. Unlike a worktree, it writes nothing into the source."""
    commit = git(source, "rev-parse", commit)
    git(source, "clone", "--quiet", "--shared", "--no-checkout", "--", ".", str(target))
    git(target, "-c", "core.hooksPath=/dev/null", "checkout", "--quiet", "--detach", commit)
    names = submodule_names(target)
    for entry in git(target, "ls-files", "--stage", "-z").split("\0"):
        details, _, path = entry.partition("\t")
        if details.startswith("160000") and path in names:
            _copy_submodule(source, names[path], path, details.split()[1], target)


def _copy_submodule(source: Path, name: str, path: str, commit: str, target: Path) -> None:
    stored = source / git(source, "rev-parse", "--git-path", f"modules/{name}")
    for local in (source / path, stored):
        with suppress(InputError):
            git(local, "cat-file", "-e", f"{commit}^{{commit}}")
            break
    else:
        raise InputError(
            f"submodule {path} lacks commit {commit[:10]} here; run `git submodule update --init --recursive`"
        )
    _copy(local, commit, target / path)
