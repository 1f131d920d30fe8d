"""Takes a repository's commits to the head, which needs them to bisect."""

import shutil
from pathlib import Path

from farm.driver.shipping import MAX_BYTES
from farm.runner.archives import list_folder
from farm.util.cleanup import temporary_folder
from farm.util.errors import InputError
from farm.util.git import git, submodule_names
from farm.util.text import show_bytes

# Only the head's history knows the last good commit, so as many go as fit.
_DEPTHS = (1000, 100, 10)
_BRANCH = "refs/heads/submitted"


def pack_commits(folder: Path, archive: Path) -> None:
    """Writes a zip archive of HEAD's latest commits, with the submodules' own, and none of the user's git settings."""
    root = Path(git(folder, "rev-parse", "--show-toplevel"))
    for depth in _DEPTHS:
        with temporary_folder() as staging:
            _fetch(root, staging, depth)
            if (size := sum(size for size, _ in list_folder(staging).values())) <= MAX_BYTES:
                shutil.make_archive(str(archive.with_suffix("")), "zip", staging)
                return
    raise InputError(
        f"--bisect sends the latest commits to the head, but {depth} of them take {show_bytes(size)}, and the limit is "
        f"{show_bytes(MAX_BYTES)}; run it on a node of the cluster, with --address auto"
    )


def _fetch(source: Path, target: Path, depth: int, *branches: str) -> None:
    target.mkdir(parents=True, exist_ok=True)
    git(target, "init", "--quiet", "--bare", "--template=")
    git(target, "symbolic-ref", "HEAD", _BRANCH)
    git(target, "fetch", "--quiet", "--no-tags", f"--depth={depth}", "--", str(source), f"HEAD:{_BRANCH}", *branches)
    for path, name in submodule_names(source).items():
        if (source / path / ".git").exists() and ".." not in Path(name).parts:
            # An earlier commit may name one that is on another branch of the submodule.
            branches = "refs/heads/*:refs/heads/own/*", "refs/remotes/*:refs/heads/remote/*"
            _fetch(source / path, target / f"modules/{name}", depth, *branches)


def unpack_commits(archive: Path, root: Path) -> None:
    """Makes `root` a repository at the submitted commit, with nothing checked out."""
    shutil.unpack_archive(archive, root / ".git")
    git(root, "config", "--file", ".git/config", "core.bare", "false")
    git(root, "read-tree", "HEAD")
