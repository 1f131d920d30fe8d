"""Follows a stage's metric files while they are written, appended to or replaced."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from farm.events import Event, Metrics, Notice, Unreadable
from farm.readers.base import CHUNK, Row
from farm.readers.files import FileReader, read_start
from farm.readers.numbering import RowNumbering
from farm.readers.record_reader import is_run_column
from farm.readers.row_order import main_name
from farm.util.errors import InputError

_TAIL_BYTES = 256
_MAX_FILES = 256


@dataclass
class _File:
    version: tuple[int, int, int]
    """The inode, the size and the modification time."""
    offset: int = 0
    tail: bytes = b""
    """The last bytes before `offset`. If they change, the file was rewritten and not appended to."""
    reader: FileReader | None = None
    predates_stage: bool = False
    """True if everything up to `offset` was written before the stage began."""
    rereading: bool = False
    emitted: int = 0
    to_skip: int = 0
    error: str = ""
    numbering: RowNumbering = field(default_factory=lambda: RowNumbering(None))
    run: str = ""
    """What the latest row had in its column that names the run."""
    first_steps: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each main metric, the run that gave its first step, and that step."""
    held_notices: dict[str, None] = field(default_factory=dict)
    """The notices of the latest reading of a file that is rewritten. Their counts change, so they wait for the end."""


class FileFollower:
    """Create this before the command starts, so that what the files already hold is not taken for its metrics."""

    def __init__(
        self,
        globs: Sequence[str],
        *,
        step_name: str | None = None,
        from_step: int | None = None,
        named: Collection[str] = (),
    ) -> None:
        self._globs, self._step_name, self._from_step, self._named = globs, step_name, from_step, named
        self._last_steps: dict[str, int] = {}
        self._files: dict[str, _File] = {}
        self._saw_metrics = False
        for path, version in self._versions().items():
            with open(path, "rb") as raw:
                raw.seek(max(version[1] - _TAIL_BYTES, 0))
                self._files[path] = _File(version, version[1], raw.read(_TAIL_BYTES), predates_stage=True)

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        for pattern in self._globs:
            if os.path.isdir(pattern):
                pattern = os.path.join(glob.escape(pattern), "**", "*tfevents*")
            for path in [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True)):
                with suppress(OSError):
                    status = os.stat(path)
                    if os.path.isfile(path) and os.access(path, os.R_OK):
                        versions[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return dict(sorted(versions.items(), key=lambda item: item[1][2])[-_MAX_FILES:])

    def poll(self, last: bool = False) -> list[Event]:
        events: list[Event] = []
        for path, version in self._versions().items():
            file = self._files.setdefault(path, _File((0, 0, 0)))
            if version != file.version:
                file.version = version
                try:
                    events.extend(self._fresh(path, file, self._read(path, file, last)))
                except InputError as error:
                    # The file may be half written. It is read again from the start when it next changes.
                    file.error, file.reader = str(error), None
                except OSError:
                    continue
        return events

    def close(self) -> list[Event]:
        for file in self._files.values():
            if file.reader is None and not file.predates_stage and not file.offset:
                # It was too short to show its format, so the last poll must read it as it is.
                file.version = 0, 0, 0
        events = self.poll(last=True)
        for path, file in self._files.items():
            try:
                events += self._fresh(path, file, file.reader.close()) if file.reader else []
                file.numbering.expect_one_run(path)
            except (InputError, OSError) as error:
                file.error = str(error)
            events += [Notice(message=message) for message in file.held_notices]
            if file.error:
                events.append(Unreadable(message=file.error))
        if self._globs and not self._saw_metrics:
            events.append(Unreadable(message=f"the stage wrote no metrics to {' or '.join(self._globs)}"))
        return events

    def _read(self, path: str, file: _File, last: bool) -> Iterator[Event]:
        with open(path, "rb") as raw:
            raw.seek(file.offset - len(file.tail))
            grew = raw.read(len(file.tail)) == file.tail and file.version[1] > file.offset
            if not grew or file.reader is None:
                raw.seek(0)
                start = read_start(raw)
                shows_format = start.count(b"\n") >= 2 or start.rstrip().endswith(b"}") or b"\0" in start
                if not shows_format and not last:
                    return
                reader = FileReader(
                    path, start, (), self._step_name, self._from_step, path=Path(path), named=self._named
                )
                file.reader, file.numbering = reader, RowNumbering(self._from_step)
                raw.seek(0)
                while grew and file.predates_stage and (chunk := raw.read(min(CHUNK, file.offset - raw.tell()))):
                    earlier = reader.feed(chunk)
                    if self._from_step:
                        # A resumed stage goes on counting these epochs. Any other stage is a new run.
                        list(file.numbering.number(earlier))
                file.rereading = file.emitted > 0 or reader.needs_whole_file
                file.to_skip, file.predates_stage, file.error = file.emitted, False, ""
                file.run, file.first_steps, file.held_notices = "", {}, {}
            while chunk := raw.read(CHUNK):
                yield from file.reader.feed(chunk)
            file.offset = raw.tell()
            raw.seek(max(file.offset - _TAIL_BYTES, 0))
            file.tail = raw.read(min(file.offset, _TAIL_BYTES))
        if file.reader.needs_whole_file:
            reader, file.reader = file.reader, None
            yield from reader.close()

    def _fresh(self, path: str, file: _File, events: Iterable[Event]) -> Iterator[Event]:
        """Gives rows their steps, and drops the metrics that a rewritten file repeats."""
        for read in events:
            if isinstance(read, Row):
                _expect_one_run(path, file, read)
            for event in file.numbering.number([read]):
                event.line = None
                if isinstance(event, Metrics):
                    self._saw_metrics, event.source = True, "file"
                    if not self._is_new(file, event):
                        continue
                    file.emitted += 1
                if isinstance(event, Notice) and file.rereading:
                    file.held_notices[event.message] = None
                else:
                    yield event

    def _is_new(self, file: _File, event: Metrics) -> bool:
        file.to_skip -= 1
        if event.step is None:
            return file.to_skip < 0
        if file.rereading:
            floor = -1 if self._from_step is None else self._from_step
            last = self._last_steps
            event.values = {name: value for name, value in event.values.items() if event.step > last.get(name, floor)}
        self._last_steps.update(dict.fromkeys(event.values, event.step))
        return bool(event.values)


def _expect_one_run(path: str, file: _File, row: Row) -> None:
    """A stage gets one verdict, which must not rest on the average of several runs."""
    file.run = next((text for column, text in row.labels.items() if is_run_column(column)), file.run)
    if file.run and row.step is not None and (name := main_name(row.values, None)):
        run, step = file.first_steps.setdefault(name, (file.run, row.step))
        if run != file.run and row.step <= step:
            raise InputError(f"{path}: it holds the runs {run!r} and {file.run!r}; give each run a file of its own")
