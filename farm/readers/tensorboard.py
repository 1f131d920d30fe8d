"""Reads the scalars in TensorBoard event files."""

import struct

from farm.events import Event, Metrics
from farm.readers.base import FileHead, FormatReader
from farm.util.errors import InputError

# Each record has its length and a checksum before it, and another checksum after it.
_HEAD, _TAIL = 12, 4
_MAX_RECORD = 256_000_000


class EventFileReader(FormatReader):
    binary = True

    @staticmethod
    def recognises(head: FileHead) -> bool:
        return b"brain.Event:" in head.data[_HEAD:64] and head.data[2:8] == bytes(6)

    def __init__(self, head: FileHead, step_name: str | None) -> None:
        self._data = bytearray()

    def feed(self, data: bytes) -> list[Event]:
        self._data += data
        events: list[Event] = []
        start = 0
        while len(self._data) >= start + _HEAD:
            (length,) = struct.unpack_from("<Q", self._data, start)
            if length > _MAX_RECORD:
                raise InputError("it is a damaged TensorBoard file")
            end = start + _HEAD + length
            if len(self._data) < end + _TAIL:
                break
            events += _scalars(bytes(self._data[start + _HEAD : end]))
            start = end + _TAIL
        del self._data[:start]
        return events


def _scalars(record: bytes) -> list[Event]:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event as Record
    from tensorboard.util.tensor_util import make_ndarray

    values = {}
    try:
        event = Record.FromString(record)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                values[str(value.tag)] = value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                array = make_ndarray(value.tensor)
                if array.dtype.kind in "fiub":
                    values[str(value.tag)] = float(array)
    except (DecodeError, TypeError, ValueError, KeyError):
        raise InputError("it is a damaged TensorBoard file") from None
    return [Metrics(values=values, step=event.step, source="file")] if values else []
