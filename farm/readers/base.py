"""What a reader of one metric file format must provide. List each reader in `files.FORMATS`."""

import json
from abc import ABC, abstractmethod

from farm.events import Event

CHUNK = 1 << 17
HEAD_LINES = 30


class FileHead:
    """The name and first chunk of a file, from which its format is recognised."""

    def __init__(self, name: str, data: bytes, text: str) -> None:
        self.name, self.data, self.text = name.lower().removesuffix(".gz"), data, text
        self.lines = [line.strip() for line in text.splitlines()[:HEAD_LINES] if line.strip()]

    def first_line_is_json_object(self) -> bool:
        try:
            return bool(self.lines) and isinstance(json.loads(self.lines[0]), dict)
        except (ValueError, RecursionError):
            return False


class FormatReader(ABC):
    binary = False
    """If false, the reader is fed UTF-8, whatever the file's encoding."""
    needs_whole_file = False
    """If true, the events come from `close`, and a file that changes is read again from its start."""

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
