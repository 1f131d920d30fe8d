"""What a reader of one metric file format must provide. List each reader in `files.FORMATS`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from farm.events import Event, Metrics
from farm.util.text import decode_text, strip_terminal_codes

CHUNK = 1 << 17
HEAD_LINES = 30
SECTION = ""
"""The label that changes where a table's header is repeated, or where a run's next event file begins."""


@dataclass(slots=True, kw_only=True)
class Row(Metrics):
    """A record of a metric file, before its run is known and its step is repaired. No check sees one."""

    labels: dict[str, str] = field(default_factory=dict)
    """The text that may tell its run from another, by column. A label holds until a later row changes it."""


class FileHead:
    """The name and first bytes of a file, from which its format is recognised."""

    def __init__(self, name: str, data: bytes, path: Path | None = None, named: Collection[str] = ()) -> None:
        self.name, self.data = name.lower().removesuffix(".gz"), data
        self.stem = Path(name.removesuffix(".gz")).stem
        self.path = path
        """Where the same bytes lie on disk. None for a pipe or a compressed file."""
        self.named = named
        """The metrics that the user names. A column that has such a name keeps it."""
        self.text = decode_text(data).replace("\0", "")
        lines = self.text.replace("\r\n", "\n").replace("\r", "\n").split("\n", HEAD_LINES)[:HEAD_LINES]
        self.lines = [plain for line in lines if (plain := strip_terminal_codes(line).strip())]

    def first_line_is_json_object(self) -> bool:
        try:
            return bool(self.lines) and isinstance(json.loads(self.lines[0]), dict)
        except (ValueError, RecursionError):
            return False


class FormatReader(ABC):
    binary = False
    """If false, the reader is fed UTF-8, whatever the file's encoding."""
    needs_whole_file = False
    """If true, the file is never appended to, and is read again from its start when it changes."""

    @staticmethod
    @abstractmethod
    def recognises(head: FileHead) -> bool: ...

    @abstractmethod
    def __init__(self, head: FileHead, step_name: str | None) -> None: ...

    @abstractmethod
    def feed(self, data: bytes) -> list[Event]:
        """Reads the next bytes, which may end in the middle of a record. Raises InputError if they are invalid."""

    def close(self) -> list[Event]:
        return []
