"""Follows a stage's metric files while they are written, appended to or replaced."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass

from farm.events import Event, Metrics, Notice, Unreadable
from farm.readers.documents import JsonDocumentReader
from farm.readers.files import CHUNK, FileReader
from farm.util.errors import InputError

_MARK = 256
_MAX_FILES = 256


@dataclass
class _File:
    version: tuple[int, int, int]
    offset: int = 0
    mark: bytes = b""
    """The bytes before `offset`. If they change, the file was written anew."""
    reader: FileReader | None = None
    stale: bool = False
    """All before `offset` was there before the stage began."""
    rereading: bool = False
    given: int = 0
    to_skip: int = 0
    error: str = ""


class FileFollower:
    """Make it before the command starts: what the files hold by then is not this stage's."""

    def __init__(self, globs: Sequence[str], *, step_name: str | None = None, from_step: int | None = None) -> None:
        self._globs, self._step_name, self._from_step = globs, step_name, from_step
        self._last_steps: dict[str, int] = {}
        self._files: dict[str, _File] = {}
        self._heard = False
        for path, version in self._versions().items():
            with open(path, "rb") as raw:
                raw.seek(max(version[1] - _MARK, 0))
                self._files[path] = _File(version, version[1], raw.read(_MARK), stale=True)

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        for pattern in self._globs:
            if os.path.isdir(pattern):
                pattern = os.path.join(glob.escape(pattern), "**", "*tfevents*")
            for path in [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True)):
                if os.path.isfile(path) and os.access(path, os.R_OK):
                    try:
                        status = os.stat(path)
                    except OSError:
                        continue
                    versions[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return dict(sorted(versions.items(), key=lambda item: item[1][2])[-_MAX_FILES:])

    def poll(self, last: bool = False) -> list[Event]:
        events: list[Event] = []
        for path, version in self._versions().items():
            file = self._files.setdefault(path, _File((0, 0, 0)))
            if version != file.version:
                file.version = version
                try:
                    events += self._fresh(file, self._read(path, file, last))
                except InputError as error:
                    # It may be half written. The next change reads it anew.
                    file.error, file.reader = str(error), None
                except OSError:
                    continue
        return events

    def close(self) -> list[Event]:
        for file in self._files.values():
            if file.reader is None and not file.stale and not file.offset:
                file.version = 0, 0, 0
        events = self.poll(last=True)
        for file in self._files.values():
            try:
                events += self._fresh(file, file.reader.close()) if file.reader else []
            except InputError as error:
                file.error = str(error)
            if file.error:
                events.append(Unreadable(message=file.error))
        if self._globs and not self._heard:
            events.append(Unreadable(message=f"the stage wrote no metrics to {' or '.join(self._globs)}"))
        return events

    def _read(self, path: str, file: _File, last: bool) -> list[Event]:
        with open(path, "rb") as raw:
            raw.seek(file.offset - len(file.mark))
            grew = raw.read(len(file.mark)) == file.mark and file.version[1] > file.offset
            if not grew or file.reader is None:
                raw.seek(0)
                start = raw.read(CHUNK)
                if start.count(b"\n") < 2 and not last and not start.rstrip().endswith(b"}") and b"\0" not in start:
                    return []
                file.reader = FileReader(path, start, (), self._step_name, self._from_step)
                raw.seek(0)
                if grew and file.stale:
                    file.reader.feed(raw.read(file.offset))
                file.rereading = file.given > 0 or isinstance(file.reader.inner, JsonDocumentReader)
                file.to_skip, file.stale, file.error = file.given, False, ""
            events = []
            while chunk := raw.read(CHUNK):
                events += file.reader.feed(chunk)
            file.offset = raw.tell()
            raw.seek(max(file.offset - _MARK, 0))
            file.mark = raw.read(min(file.offset, _MARK))
        if isinstance(file.reader.inner, JsonDocumentReader):
            reader, file.reader = file.reader, None
            events += reader.close()
        return events

    def _fresh(self, file: _File, events: list[Event]) -> list[Event]:
        """Without what a rewritten file repeats."""
        fresh: list[Event] = []
        for event in events:
            event.line = None
            if isinstance(event, Metrics):
                self._heard, event.source = True, "file"
                if not self._is_news(file, event):
                    continue
                file.given += 1
            if not isinstance(event, Notice) or not file.rereading:
                fresh.append(event)
        return fresh

    def _is_news(self, file: _File, event: Metrics) -> bool:
        file.to_skip -= 1
        if event.step is None:
            return file.to_skip < 0
        if file.rereading:
            floor = -1 if self._from_step is None else self._from_step
            last = self._last_steps
            event.values = {name: value for name, value in event.values.items() if event.step > last.get(name, floor)}
        self._last_steps.update(dict.fromkeys(event.values, event.step))
        return bool(event.values)
