"""Reads the scalars in TensorBoard event files."""

import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from farm.events import Event, Notice
from farm.readers.base import FileHead, FormatReader, Row
from farm.readers.records import eval_name
from farm.series.names import HELD_OUT
from farm.util.errors import InputError

# Each record has its length and a checksum before it, and another checksum after it.
_HEAD, _TAIL = 12, 4
_MAX_RECORD = 256_000_000
# Megatron and its forks write most scalars again, with a count of samples or tokens in place of the step.
_OTHER_AXIS = re.compile(r" vs (samples|tokens|gigaflos.*)$|^steps-vs-(samples|tokens)/")
# DeepSpeed writes these once for each update, and only against samples. So they are counted, as lines with no step are.
_ONLY_BY_SAMPLES = "Train/Samples/"
_SPLIT_FOLDER = re.compile(rf"(.*[-_])?(train|training|{'|'.join(sorted(HELD_OUT))})", re.IGNORECASE)


def run_folder(file: Path) -> tuple[Path, bool]:
    """Returns the folder of the run that wrote an event file, and whether the file holds its evaluations.

    Keras and `add_scalars` write one run to folders such as `train` and `validation`, with the same tags in each.
    """
    folder = file.parent
    if found := _SPLIT_FOLDER.fullmatch(folder.name):
        siblings = filter(None, (_SPLIT_FOLDER.fullmatch(each.name) for each in folder.parent.iterdir()))
        held_out = {each[2].lower() in HELD_OUT for each in siblings if each[1] == found[1]}
        if len(held_out) == 2:
            return folder.parent, found[2].lower() in HELD_OUT
    # `add_hparams` writes to a folder that is named by the time.
    return folder.parent if re.fullmatch(r"\d{10}\.\d+", folder.name) else folder, False


@contextmanager
def _as_os_error() -> Iterator[None]:
    """The loader opens its file again for each read, and has errors of its own for one that a job has removed."""
    from tensorboard.compat import tf

    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


class EventFileReader(FormatReader):
    binary = True

    @staticmethod
    def recognises(head: FileHead) -> bool:
        return b"brain.Event:" in head.data[_HEAD:64] and head.data[2:8] == bytes(6)

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

        self._copy = None
        if head.path is None:
            # TensorBoard's loader reads only from a path.
            self._copy = tempfile.NamedTemporaryFile(prefix="farm-", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            self._path = Path(self._copy.name)
        else:
            self._path = head.path.absolute()
        self._is_held_out = head.path is not None and run_folder(self._path)[1]
        self._named = head.named
        with _as_os_error():
            self._loader = RawEventFileLoader(str(self._path))
        self._fed = self._read = 0

    def feed(self, data: bytes) -> list[Event]:
        if self._copy:
            self._copy.write(data)
        self._fed += len(data)
        events: list[Event] = []
        # The loader could read on, but what was there before a stage began is fed apart from what came after.
        with _as_os_error():
            while self._read < self._fed and (record := next(self._loader.Load(), None)) is not None:
                self._read += _HEAD + len(record) + _TAIL
                events += self._scalars(record)
        return events

    def close(self) -> list[Event]:
        """The loader stops without a word at a record that is incomplete or fails its checksum."""
        if (left := self._fed - self._read) <= 0:
            return []
        with self._path.open("rb") as file:
            file.seek(self._read)
            length = int.from_bytes(file.read(8), "little")
        if not left < _HEAD + length + _TAIL < _MAX_RECORD:
            raise self._damaged()
        return [Notice(message=f"the last record of a TensorBoard file is cut short; {left:,} bytes were not read")]

    def _damaged(self) -> InputError:
        return InputError(f"it is a damaged TensorBoard file; only its first {self._read:,} bytes can be read")

    def _scalars(self, record: bytes) -> list[Event]:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event as Record

        try:
            event = Record.FromString(record)
            scalars = {str(value.tag): _scalar(value) for value in event.summary.value}
        except (DecodeError, TypeError, ValueError, KeyError):
            raise self._damaged() from None
        by_step = (tag for tag in scalars if tag in self._named or not _OTHER_AXIS.search(tag))
        values = {self._name(tag): value for tag in by_step if (value := scalars[tag]) is not None}
        step = None if all(tag.startswith(_ONLY_BY_SAMPLES) for tag in scalars) else event.step
        return [Row(values=values, step=step, source="file")] if values else []

    def _name(self, tag: str) -> str:
        return eval_name(tag) if self._is_held_out and tag not in self._named else tag


def _scalar(value: Any) -> float | None:
    from tensorboard.util.tensor_util import make_ndarray

    if value.HasField("simple_value"):
        return float(value.simple_value)
    if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
        array = make_ndarray(value.tensor)
        return float(array) if array.dtype.kind in "fiub" else None
    return None
