"""The folders of the node that a job's container sees. Each has the same path inside, except /tmp."""

import glob
import os
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

import farm
from farm.model.paths import repository_of
from farm.runner.engines import Mount
from farm.runner.messages import AttemptSpec
from farm.runner.workspace import Workspace
from farm.util.errors import FarmError

TMP = Path("/tmp")


def shared_folders(spec: AttemptSpec, workspace: Workspace, resolve: Callable[[str], Path]) -> dict[Path, bool]:
    """Maps each path to whether it is read-only. `resolve` fills in a path that the suite gives."""
    is_shipped = not (spec.local or spec.shared_folder)
    code, package = workspace.root if is_shipped else repository_of(workspace.root), Path(farm.__file__).parent
    writable = [code, workspace.job_dir, workspace.home, workspace.channel, *_linked_folders(workspace.cwd)]
    read_only = [package, *_linked_folders(package)]
    if spec.original and not is_shipped:
        # A revision's copy repeats the repository's whole path, has data beside it, and links to the larger files.
        writable.append(workspace.root.parents[len(Path(spec.original).parts) - 2])
        read_only.append(Path(spec.original))
    folders = dict.fromkeys(read_only, True) | dict.fromkeys(writable, False)
    for entry in spec.job.mounts:
        path = _normal(workspace.cwd / os.path.expanduser(entry.removesuffix(":ro")))
        if not path.exists():
            hint = "; a mount has the same path inside, and only `:ro` may follow it" * (":" in str(path))
            raise FarmError(f"`mounts` names {path}, which this node does not have{hint}")
        folders[path] = entry.endswith(":ro")
    for stage in spec.job.stages:
        for written in filter(None, (stage.info.checkpoint, *stage.info.outputs, *stage.metrics)):
            if not is_within(path := _normal(resolve(written)), folders):
                folders[_nearest_folder(path)] = False
    return folders


def mounts_for(folders: dict[Path, bool], tmp: Path) -> list[Mount]:
    """Outer folders come first. `tmp` becomes the container's /tmp, unless the node's own is among the folders."""
    mounts = {TMP: Mount(TMP, tmp)} | {path: Mount(path, path, read_only) for path, read_only in folders.items()}
    for path in folders:
        if TMP in path.parents:
            # Docker would make these as root, and the job's folder could then never be removed.
            (tmp / (path if path.is_dir() else path.parent).relative_to(TMP)).mkdir(parents=True, exist_ok=True)
    return sorted(mounts.values())


def is_within(path: Path, folders: dict[Path, bool]) -> bool:
    return any(map(path.is_relative_to, folders))


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _linked_folders(folder: Path) -> Iterator[Path]:
    """The targets of links such as `data -> /datasets/c4`."""
    return (_normal(folder / each.readlink()) for each in folder.iterdir() if each.is_symlink() and each.is_dir())


def _nearest_folder(path: Path) -> Path:
    """The innermost existing folder above a path or a glob. Its own folder stays the script's to make or replace."""
    above = takewhile(lambda each: not glob.has_magic(each.name) and each.is_dir(), reversed(path.parents))
    if (folder := [*above][-1]) == Path("/"):
        raise FarmError(f"{path} is in no folder of this node, so it would be lost with the container; use `job.dir`")
    return folder
