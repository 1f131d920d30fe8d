"""One pipe's bytes as events. However the bytes are split, the events are the same."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from io import BytesIO
from itertools import compress, count, repeat

from farm.events import Event, Metrics, Notice, Sync
from farm.readers.bars import BarValues, TrainerSteps
from farm.readers.loads import LoadReader
from farm.readers.records import MAX_STEP
from farm.readers.shapes import DIGITS_TO_ZERO, Bar, Shape, find_shape, is_whole_bar, read_number, without_escapes
from farm.readers.steps import RankCopies, StepNumbers
from farm.series.names import Kind, classify

MAX_LINE = 65_536
_MAX_SHAPE_BYTES = 8_000_000
_UNSEEN = Shape()
_HELD_OUT = frozenset((Kind.EVAL_LOSS, Kind.EVAL))
_MEASURES = _HELD_OUT | {Kind.LOSS, Kind.GRAD_NORM, Kind.REWARD}


def check_pattern(pattern: str) -> str:
    try:
        groups = set(re.compile(pattern).groupindex)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if not groups - {"step"}:
        raise ValueError(r"name each value's group, as in (?P<loss>\S+)")
    return pattern


class _Writer:
    """What is remembered of one rank's lines."""

    def __init__(self, rank: int | None, from_step: int | None) -> None:
        self.loads = LoadReader(rank)
        self.bar = BarValues()
        self.trainer = TrainerSteps()
        self.steps = StepNumbers(from_step)
        self.copies = RankCopies()
        self.epoch: float | None = None
        """From a line of its own, such as `Epoch 2/10`."""
        self.training_names: tuple[str, ...] = ()


class LogReader:
    def __init__(
        self,
        patterns: Sequence[str] = (),
        *,
        step_name: str | None = None,
        rank: int | None = None,
        from_step: int | None = None,
    ) -> None:
        self.line = 1
        """The number of the line being read. Set it where several pipes share a log."""
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._step_name, self._rank, self._from_step = step_name, rank, from_step
        self._shapes: dict[bytes, Shape | None] = {}
        self._numbered: dict[tuple[bytes, ...], Shape] = {}
        self._shape_bytes = 0
        self._writers: dict[int | None, _Writer] = {}
        self._rest = b""
        self._told_of_length = False
        self._events: list[Event] = []

    def feed(self, data: bytes) -> list[Event]:
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        data, self._rest = data[:end], data[end : end + MAX_LINE + 1]
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        if b"\r" in data or self._patterns:
            for line in data.split(b"\n"):
                for piece in line.split(b"\r"):
                    self._read(piece)
                self.line += 1
            self.line -= 1
        elif data:
            self._read_known_shapes(data)
        return self._take()

    @property
    def holds_back(self) -> bool:
        return bool(self._rest) or any(each.trainer.held or each.loads.open for each in self._writers.values())

    def idle(self) -> list[Event]:
        """The pipe has gone quiet: gives what was held back in case more followed."""
        if is_whole_bar(self._rest):
            rest, self._rest = self._rest, b""
            self._read(rest)
        for writer in self._writers.values():
            self._events += writer.trainer.flush()
            if not writer.loads.awaits_keys:
                self._events += writer.loads.flush()
        return self._take()

    def close(self) -> list[Event]:
        rest, self._rest = self._rest, b""
        self._read(rest)
        for writer in self._writers.values():
            self._events += writer.loads.flush() + writer.trainer.flush() + writer.bar.close() + writer.copies.close()
        return self._take()

    def _take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _read_known_shapes(self, data: bytes) -> None:
        """Passes over lines of a shape that says nothing without a step of Python for each."""
        # Twice as quick as `split`.
        first, lines = self.line, BytesIO(data).readlines()
        shapes = list(map(self._shapes.get, BytesIO(data.translate(DIGITS_TO_ZERO)), repeat(_UNSEEN)))
        for index in compress(count(), shapes):
            self.line, shape = first + index, shapes[index]
            if shape is not None and shape.plain and not shape.numbered:
                self._read_plain(shape, lines[index])
            else:
                self._read(lines[index][:-1])
        self.line = first + len(lines)

    def _read(self, line: bytes) -> None:
        if len(line) > MAX_LINE:
            line = line[:MAX_LINE].rpartition(b" ")[0]
            if not self._told_of_length:
                self._told_of_length = True
                self._events.append(Notice(message=f"only the first {MAX_LINE:,} bytes of a line are read"))
        if not line or (self._patterns and self._read_patterns(line)):
            return
        shape = self._shape_of(line)
        if shape is None:
            return
        if shape.plain:
            self._read_plain(shape, line)
            return
        rank = self._rank_of(shape, line)
        writer = self._writer(rank)
        if shape.blank:
            writer.trainer.clear()
        elif shape.bar:
            self._read_bar(shape, shape.bar, line, writer, rank)
        elif shape.overflow:
            self._events.append(Metrics(values={"overflow": 1.0}, rank=rank, line=self.line))
        elif shape.keys and not shape.kinds & _MEASURES:
            self._events += writer.loads.read(without_escapes(line).decode(errors="replace"), self.line)
            if shape.step and shape.names:
                self._read_values(shape, line, writer, rank)
        elif shape.names:
            self._events += writer.loads.flush()
            self._read_values(shape, line, writer, rank)

    def _shape_of(self, line: bytes) -> Shape | None:
        key = line.translate(DIGITS_TO_ZERO) + b"\n"
        shape = self._shapes.get(key, _UNSEEN)
        if shape is _UNSEEN:
            shape = self._shapes[key] = self._find_shape(line)
        if shape is not None and shape.numbered:
            names = (key, *(line[span] for span in shape.numbered))
            shape = self._numbered.get(names) or self._find_shape(line)
            if shape is not None:
                self._numbered[names] = shape
        return shape

    def _find_shape(self, line: bytes) -> Shape | None:
        self._shape_bytes += len(line) + 400
        if self._shape_bytes > _MAX_SHAPE_BYTES:
            self._shape_bytes = 0
            self._shapes.clear()
            self._numbered.clear()
        return find_shape(line, self._step_name)

    def _rank_of(self, shape: Shape, line: bytes) -> int | None:
        return self._rank if shape.rank is None or self._rank is not None else int(line[shape.rank][:6])

    def _writer(self, rank: int | None) -> _Writer:
        if rank not in self._writers:
            self._writers[rank] = _Writer(rank, self._from_step)
        return self._writers[rank]

    def _read_plain(self, shape: Shape, line: bytes) -> None:
        assert shape.step is not None
        rank = self._rank if shape.rank is None else self._rank_of(shape, line)
        writer = self._writers.get(rank) or self._writer(rank)
        if writer.loads.open:
            self._events += writer.loads.flush()
        step, values = int(line[shape.step]), shape.values(line)
        if writer.epoch is None:
            step = writer.steps.restarts.follow(step, values, self._events)
        elif not shape.global_step:
            step = writer.steps.across_epochs(step, writer.epoch)
        writer.steps.note(step)
        writer.training_names = shape.names
        self._events.append(Metrics(values=values, step=step, rank=rank, line=self.line))

    def _read_bar(self, shape: Shape, bar: Bar, line: bytes, writer: _Writer, rank: int | None) -> None:
        position = int(line[bar.position][:15])
        if not bar.described and not bar.nested:
            self._events += writer.trainer.draw(position)
        if shape.kinds & _MEASURES and not bar.evaluates:
            self._events += writer.loads.flush()
            step = None if shape.step is None else _whole(read_number(line[shape.step]))
            event = Metrics(values=shape.values(line), step=step, rank=rank, line=self.line)
            self._events += writer.bar.read(event, position)
        glued = line[bar.end :].removeprefix(b"\x1b[A")
        if not is_whole_bar(glued) and b"%|" not in glued:
            self._read(glued)

    def _read_values(self, shape: Shape, line: bytes, writer: _Writer, rank: int | None) -> None:
        values = shape.values(line)
        epoch = next((values[name] for name in values if classify(name)[0] is Kind.EPOCH), None)
        step = None if shape.step is None else _whole(read_number(line[shape.step]))
        if step is not None and shape.rounded_to:
            step = writer.steps.unrounded(step, shape.rounded_to, values)
        elif step is not None:
            if epoch is not None and shape.kinds & {Kind.LOSS, Kind.SYNC} and not shape.global_step:
                step = writer.steps.across_epochs(step, epoch)
            elif shape.kinds & _MEASURES and shape.kinds & _MEASURES <= _HELD_OUT:
                step = writer.steps.of_evaluation(writer.steps.restarts.place(step))
            elif Kind.LOSS in shape.kinds and epoch is None and writer.epoch is None:
                step = writer.steps.restarts.follow(step, values, self._events)
            else:
                step = writer.steps.restarts.place(step)
            writer.steps.note(step)
        event = Metrics(values=values, step=step, rank=rank, line=self.line)
        if shape.kinds == {Kind.EPOCH} and step is None:
            writer.epoch = epoch
        elif Kind.LOSS in shape.kinds:
            writer.training_names = shape.names
        elif step is not None and Kind.GRAD_NORM in shape.kinds:
            _restore_vanished_loss(values, writer.training_names)
        if Kind.SYNC in shape.kinds and not self._split_sync(event, epoch):
            return
        if step is not None:
            self._events.append(event)
        elif epoch is not None and line.rstrip().endswith(b"}") and b"'epoch': " in line:
            self._events += writer.trainer.read(event, "loss" in values)
        elif Kind.LOSS in shape.kinds and rank is None:
            self._events += writer.copies.read(event)
        elif shape.kinds & _MEASURES or writer.training_names:
            self._events.append(event)
        else:
            # Before training begins, `lr=0.1` is a setting being printed.
            event.values = {name: values[name] for name in values if classify(name)[0] is Kind.OTHER}
            if event.values:
                self._events.append(event)

    def _split_sync(self, event: Metrics, epoch: float | None) -> bool:
        """Sends the accumulation flag on its own. True if anything else is left."""
        for name in [name for name in event.values if classify(name)[0] is Kind.SYNC]:
            flag = bool(event.values.pop(name))
            self._events.append(Sync(boundary=flag, step=event.step, epoch=epoch, rank=event.rank, line=event.line))
        return any(classify(name)[0] is not Kind.EPOCH for name in event.values)

    def _read_patterns(self, line: bytes) -> bool:
        text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", line.decode(errors="replace"))
        values = {}
        for pattern in self._patterns:
            match = pattern.search(text)
            for name, written in match.groupdict().items() if match else ():
                try:
                    values[name] = read_number((written or "-").strip().encode())
                except ValueError:
                    continue
        step = _whole(values.pop(self._step_name or "step", math.nan))
        if not values:
            return False
        shape = self._shape_of(line)
        rank = self._rank_of(shape, line) if shape else self._rank
        if shape and shape.step and step is None:
            step = _whole(read_number(line[shape.step]))
        event = Metrics(values=(shape.values(line) if shape else {}) | values, step=step, rank=rank, line=self.line)
        if self._split_sync(event, values.get("epoch")):
            self._events.append(event)
        return True


def _whole(number: float) -> int | None:
    return int(number) if 0 <= number <= MAX_STEP else None


def _restore_vanished_loss(values: dict[str, float], training_names: tuple[str, ...]) -> None:
    """Megatron-LM leaves a NaN loss out of its line, and also that of a step that loss scaling skipped."""
    lost = [name for name in training_names if name not in values]
    by_kind = {classify(name)[0]: value for name, value in values.items()}
    if by_kind.get(Kind.SKIPPED) and by_kind.get(Kind.LOSS_SCALE, 1) != 1:
        return
    if len(values) > 1 and set(values) < set(training_names) and all(classify(n)[0] is Kind.LOSS for n in lost):
        values.update(dict.fromkeys(lost, math.nan))
