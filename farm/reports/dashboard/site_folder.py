"""The folder that the site is written to. It may also hold the user's own files, which are never touched."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from farm.model.paths import write_atomically
from farm.util.errors import InputError

_PATTERNS = ("jobs/*", "nights/*", "reports/*/report.html")


def _stamp(name: str) -> bytes:
    """A file's first line. It holds the file's own name, so that a copy which the user made is theirs."""
    words = f"farm dashboard wrote {name}, and will replace it."
    return os.fsencode(f"// {words}\n" if name.endswith(".js") else f"<!-- {words} -->\n")


class SiteFolder:
    def __init__(self, path: Path, names: Iterable[str]) -> None:
        """Refuses the folder, before anything is written, if something else is in the place of one of `names`."""
        self.path, self._written = path, set[str]()
        if os.path.lexists(path) and not path.is_dir():
            raise InputError(f"{path} is not a folder; give --out another")
        for name in names:
            self._refuse_if_taken(name)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {path} for the dashboard: {error.strerror}") from None

    def _obstacle(self, name: str) -> Path | None:
        """A link counts as the user's, since it may lead out of the folder."""
        for part in reversed(Path(name).parents[:-1]):
            folder = self.path / part
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                return folder
        path, stamp = self.path / name, _stamp(name).rstrip()
        if path.is_file() and not path.is_symlink():
            with suppress(OSError), path.open("rb") as file:
                return None if file.read(len(stamp)) == stamp else path
        return path if os.path.lexists(path) else None

    def _refuse_if_taken(self, name: str) -> None:
        if obstacle := self._obstacle(name):
            raise InputError(f"{obstacle} was not written by `farm dashboard`; move it, or give --out another folder")

    def write(self, name: str, text: str) -> None:
        self._refuse_if_taken(name)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / name, _stamp(name) + text.encode(errors="replace"))
        self._written.add(name)

    def finish(self) -> None:
        """Removes what only an earlier build wrote, such as the report of a run that has been pruned since."""
        for path in [path for pattern in _PATTERNS for path in self.path.glob(pattern)]:
            name = path.relative_to(self.path).as_posix()
            if name not in self._written and not self._obstacle(name):
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
        # Without this file, GitHub Pages leaves out names that begin with an underscore.
        with suppress(FileExistsError):
            (self.path / ".nojekyll").touch(exist_ok=False)
