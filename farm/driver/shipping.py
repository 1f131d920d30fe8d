"""Packs the suite's folder for other nodes."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from farm.model.paths import is_generated, repository_of
from farm.runner.archives import pack
from farm.util.errors import InputError
from farm.util.text import decode_text, show_bytes

MAX_BYTES = 100 << 20
Rules = list[tuple[Path, GitIgnoreSpec]]


def _rules_in(folder: Path) -> Rules:
    file = folder / ".gitignore"
    lines = decode_text(file.read_bytes()).splitlines() if file.is_file() else []
    return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []


def _ignored(path: Path, rules: Rules) -> bool:
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    if is_generated(path):
        return True
    for base, spec in reversed(rules):
        if (ignored := spec.check_file(path.relative_to(base).as_posix() + slash).include) is not None:
            return ignored
    return False


def source_paths(folder: Path) -> Iterator[Path]:
    """Leaves out what .gitignore files name, virtual environments and the farm's own folders."""
    repository = repository_of(folder)
    above = [rule for each in reversed(folder.parents) if each.is_relative_to(repository) for rule in _rules_in(each)]
    inherited = {folder: [] if _ignored(folder, above) else above}
    for parent, folders, files in os.walk(folder):
        rules = inherited.pop(Path(parent)) + _rules_in(Path(parent))
        folders[:] = [name for name in folders if not _ignored(Path(parent, name), rules)]
        inherited |= {Path(parent, name): rules for name in folders}
        for name in [*folders, *(name for name in files if not _ignored(Path(parent, name), rules))]:
            yield Path(parent, name)


def pack_folder(folder: Path) -> bytes:
    """Returns a tar archive of the folder's `source_paths`."""
    sizes = {os.path.relpath(path, folder): path.lstat().st_size for path in source_paths(folder)}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        raise InputError(
            f"{folder} holds {show_bytes(total)}, and at most {show_bytes(MAX_BYTES)} is shipped to other nodes; "
            f"list large files in .gitignore, such as {', '.join(f'{n} ({show_bytes(sizes[n])})' for n in largest)}"
        )
    archive = io.BytesIO()
    pack(folder, sizes, archive)
    return archive.getvalue()
