"""Tells whether two runs had the same code, with or without git."""

import hashlib
from itertools import islice
from pathlib import Path

from farm.driver.shipping import source_paths
from farm.model.paths import repository_of

# Jobs may write logs and results beside their code, so only these files count.
_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".gin", ".json", ".cu", ".cpp")
_MAX_PATHS, _MAX_BYTES = 5000, 1 << 20


def code_digest(folder: Path, commit: str | None, dirty: bool) -> str:
    """Returns an empty string if there are too many files to read and no clean commit stands for them."""
    root, digest = repository_of(folder), hashlib.sha256((commit or "").encode())
    try:
        paths = list(islice(source_paths(root), _MAX_PATHS))
        if len(paths) < _MAX_PATHS:
            for path in sorted(each for each in paths if each.suffix in _SUFFIXES and each.is_file()):
                with path.open("rb") as file:
                    digest.update(bytes(path.relative_to(root)) + b"\0" + file.read(_MAX_BYTES))
            return digest.hexdigest()
    except (OSError, ValueError):
        pass
    return "" if dirty else commit or ""
