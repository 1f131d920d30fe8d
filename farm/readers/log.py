"""Turns the bytes of one log into events. The events are the same however the bytes are split into chunks."""

import math
import re
from collections.abc import Sequence

from farm.events import Event, Metrics, Notice, Sync
from farm.readers.bars import BarValues, TrainerSteps
from farm.readers.batches import EpochBatches
from farm.readers.boxed_table import BoxedTable
from farm.readers.keras_bar import KerasBar
from farm.readers.layouts import Bar, BatchCount, Layout, LayoutCache, is_whole_bar, read_number, without_escapes
from farm.readers.loads import LoadReader
from farm.readers.records import as_step
from farm.readers.steps import RankDuplicates, StepCounter
from farm.series.names import Kind, classify

MAX_LINE = 65_536
_EVAL_KINDS = frozenset((Kind.EVAL_LOSS, Kind.EVAL))
_RESULT_KINDS = _EVAL_KINDS | {Kind.LOSS, Kind.GRAD_NORM, Kind.REWARD}


def check_pattern(pattern: str) -> str:
    """Returns a user's regular expression, or raises ValueError if it cannot give a metric."""
    try:
        groups = set(re.compile(pattern).groupindex)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if not groups - {"step"}:
        raise ValueError(r"name each value's group, as in (?P<loss>\S+)")
    return pattern


class LogReader:
    """Splits a log into lines, and hands each line to the reader for the rank that printed it."""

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
        self._layouts = LayoutCache(step_name)
        self._table = BoxedTable(step_name, rank)
        self._ranks: dict[int | None, _RankReader] = {}
        self._partial_line = b""
        self._noted_long_line = False

    def feed(self, data: bytes) -> list[Event]:
        data = self._partial_line + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial_line = data[end : end + MAX_LINE + 1]
        events: list[Event] = []
        for number, line in enumerate(data[:end].split(b"\n"), self.line):
            self.line = number
            for redraw in line.split(b"\r"):
                events += self._read(redraw)
        return events

    @property
    def holds_back(self) -> bool:
        """True if some output is waiting for what follows it. Call `idle` if nothing follows."""
        return bool(self._partial_line) or any(rank.trainer.pending or rank.loads.open for rank in self._ranks.values())

    def idle(self) -> list[Event]:
        """Returns the events that were held back, now that the pipe has gone quiet."""
        events = self._read_partial_line() if is_whole_bar(self._partial_line) else []
        for rank in self._ranks.values():
            events += rank.trainer.flush()
            if not rank.loads.awaits_keys:
                events += rank.loads.flush()
        return events

    def close(self) -> list[Event]:
        events = self._read_partial_line()
        for rank in self._ranks.values():
            events += rank.close()
        return events

    def _read_partial_line(self) -> list[Event]:
        line, self._partial_line = self._partial_line, b""
        return self._read(line)

    def _read(self, line: bytes) -> list[Event]:
        events: list[Event] = []
        if len(line) > MAX_LINE:
            line = line[:MAX_LINE].rpartition(b" ")[0]
            if not self._noted_long_line:
                self._noted_long_line = True
                events.append(Notice(message=f"only the first {MAX_LINE:,} bytes of a line are read"))
        if not line:
            return events
        table = self._table.read(line, self.line)
        if table is not None and not self._patterns:
            return events + table
        layout = self._layouts.get(line)
        if self._patterns and (matched := self._read_patterns(layout or Layout(), line)):
            return events + matched
        if layout is None:
            return events
        rank = self._rank_of(layout, line)
        if rank not in self._ranks:
            self._ranks[rank] = _RankReader(rank, self._from_step)
        events += self._ranks[rank].read(layout, line, self.line)
        if layout.bar:
            # A bar ends with no newline, so the next output may follow it on the same line.
            rest = line[layout.bar.end :].removeprefix(b"\x1b[A")
            if not is_whole_bar(rest) and b"%|" not in rest:
                events += self._read(rest)
        return events

    def _rank_of(self, layout: Layout, line: bytes) -> int | None:
        return self._rank if layout.rank is None or self._rank is not None else int(line[layout.rank][:6])

    def _read_patterns(self, layout: Layout, line: bytes) -> list[Event]:
        """Applies the user's patterns. Their values are added to those that the line gives by itself."""
        text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", line.decode(errors="replace"))
        values = {}
        for match in filter(None, (pattern.search(text) for pattern in self._patterns)):
            for name, group in match.groupdict().items():
                try:
                    values[name] = read_number((group or "-").strip().encode())
                except ValueError:
                    continue
        step = as_step(values.pop(self._step_name or "step", math.nan))
        if not values:
            return []
        event = layout.metrics(line, self._rank_of(layout, line), self.line)
        event.values |= values
        event.step = event.step if step is None else step
        events = _pop_sync_flags(event, values.get("epoch"))
        return [*events, event] if _has_metrics(event) else events


class _RankReader:
    """Reads the lines of one rank, and keeps the state that carries from one line to the next."""

    def __init__(self, rank: int | None, from_step: int | None) -> None:
        self.loads = LoadReader(rank)
        self.trainer = TrainerSteps()
        self._bar = BarValues(from_step)
        self._keras = KerasBar(from_step)
        self._batches = EpochBatches(from_step)
        self._duplicates = RankDuplicates()
        self._rich_step: int | None = None
        """The step of Lightning's rich bar, while its wrapped lines may still follow."""
        self._rank = rank
        self._steps = StepCounter(from_step)
        self._heading_epoch: float | None = None
        """The epoch from the latest heading, such as `Epoch 2/10`."""
        self._training_names: tuple[str, ...] = ()
        """The names on the latest line that had a training loss."""

    def close(self) -> list[Event]:
        events = self.loads.flush() + self.trainer.flush() + self._bar.close() + self._keras.close()
        return events + self._batches.flush() + self._duplicates.close()

    def read(self, layout: Layout, line: bytes, number: int) -> list[Event]:
        if layout.blank:
            self.trainer.clear()
            return []
        event = layout.metrics(line, self._rank, number)
        if self._rich_step is not None and event.step is None and without_escapes(line).startswith(b" " * 20):
            event.step = self._rich_step
            return [event]
        self._rich_step = None
        if layout.bar:
            return self._read_bar(layout, layout.bar, line, event)
        if layout.batches:
            return self.loads.flush() + self._read_batch_count(layout, layout.batches, line, event)
        if layout.overflow:
            return [Metrics(values={"overflow": 1.0}, rank=self._rank, line=number)]
        if layout.mentions_keys and not layout.kinds & _RESULT_KINDS:
            events = self.loads.read(without_escapes(line).decode(errors="replace"), number)
            return events + self._read_values(layout, line, event) if layout.step and layout.fields else events
        events = self.loads.flush() + self._batches.flush()
        if layout.is_heading and layout.epoch_name and math.isfinite(epoch := event.values[layout.epoch_name]):
            events += self._keras.heading(int(epoch))
        return events + self._read_values(layout, line, event)

    def _read_batch_count(self, layout: Layout, count: BatchCount, line: bytes, event: Metrics) -> list[Event]:
        event.recounted = True
        epoch, position, total = (count.read(line, name) for name in ("epoch", "position", "total"))
        if count.style == "evaluation":
            return self._batches.evaluate(event, position)
        if count.style == "rich":
            event.step = self._rich_step = epoch * total + position
            return [event]
        if Kind.LOSS in layout.kinds:
            self._training_names = tuple(layout.fields)
        if count.style != "training":
            return self._keras.read(event, position, total or None, is_summary=count.style == "keras summary")
        events = self._batches.flush()
        if layout.kinds & _EVAL_KINDS and Kind.LOSS not in layout.kinds:
            return events + self._batches.evaluate(event, position)
        event.step = self._batches.training_step(epoch, position, total)
        self._steps.note(event.step)
        return [*events, *_pop_sync_flags(event, epoch), event]

    def _read_bar(self, layout: Layout, bar: Bar, line: bytes, event: Metrics) -> list[Event]:
        position = int(line[bar.position][:15])
        events = [] if bar.has_description or bar.is_nested else self.trainer.draw(position)
        total = int(line[bar.total][:15]) if bar.total else None
        if layout.kinds & _RESULT_KINDS and not bar.is_eval:
            epoch = event.values[layout.epoch_name] if layout.epoch_name else self._heading_epoch
            events += self.loads.flush() + self._bar.read(event, position, total, epoch)
        elif not position and not bar.is_eval:
            self._bar.begin(total)
        return events

    def _read_values(self, layout: Layout, line: bytes, event: Metrics) -> list[Event]:
        events: list[Event] = []
        epoch = event.values[layout.epoch_name] if layout.epoch_name else None
        if event.step is not None and layout.rounded_to:
            event.step = self._steps.unrounded(event.step, layout.rounded_to, event.values)
        elif layout.step_name in self._training_names and layout.kinds & _EVAL_KINDS and Kind.LOSS not in layout.kinds:
            # The training lines show this count beside their step, so it counts something else, such as batches.
            event.recounted, event.step = event.step != self._steps.last, self._steps.last
        elif event.step is not None:
            event.step = self._global_step(event.step, layout, line, event.values, events)
            self._steps.note(event.step)
        if layout.kinds == {Kind.EPOCH} and event.step is None:
            self._heading_epoch = epoch
        elif Kind.LOSS in layout.kinds:
            self._training_names = tuple(layout.fields)
        elif event.step is not None and Kind.GRAD_NORM in layout.kinds:
            _restore_omitted_loss(event.values, self._training_names)
        if Kind.SYNC in layout.kinds:
            events += _pop_sync_flags(event, epoch)
            if not _has_metrics(event):
                return events
        if event.step is not None:
            return [*events, event]
        if epoch is not None and line.rstrip().endswith(b"}") and b"'epoch': " in line:
            return events + self.trainer.read(event)
        if Kind.LOSS in layout.kinds and self._rank is None:
            return events + self._duplicates.read(event)
        if not layout.kinds & _RESULT_KINDS and not self._training_names:
            # Before training begins, `lr=0.1` is a setting being printed.
            event.values = {name: value for name, value in event.values.items() if classify(name)[0] is Kind.OTHER}
        return [*events, event] if event.values else events

    def _global_step(
        self, step: int, layout: Layout, line: bytes, values: dict[str, float], notices: list[Event]
    ) -> int:
        """Converts a printed step, which may restart each epoch, to one that counts from the start of the run."""
        steps, results = self._steps, layout.kinds & _RESULT_KINDS
        total = int(line[layout.step_total][:15]) if layout.step_total else None
        if layout.epoch_name and layout.kinds & {Kind.LOSS, Kind.SYNC} and not layout.step_is_global:
            return steps.across_epochs(step, values[layout.epoch_name], total)
        if results and results <= _EVAL_KINDS:
            return steps.of_evaluation(steps.restarts.place(step))
        if Kind.LOSS in layout.kinds and not layout.epoch_name:
            if self._heading_epoch is None:
                return steps.restarts.follow(step, values, notices)
            return step if layout.step_is_global else steps.across_epochs(step, self._heading_epoch, total)
        return steps.restarts.place(step)


def _pop_sync_flags(event: Metrics, epoch: float | None) -> list[Event]:
    """Moves the gradient-accumulation flags out of the metrics, into events of their own."""
    names = [name for name in event.values if classify(name)[0] is Kind.SYNC]
    flags = [bool(event.values.pop(name)) for name in names]
    return [Sync(boundary=flag, step=event.step, epoch=epoch, rank=event.rank, line=event.line) for flag in flags]


def _has_metrics(event: Metrics) -> bool:
    return any(classify(name)[0] is not Kind.EPOCH for name in event.values)


def _restore_omitted_loss(values: dict[str, float], training_names: tuple[str, ...]) -> None:
    """Megatron-LM omits a NaN loss from its line. Puts it back, unless loss scaling skipped the step."""
    omitted = [name for name in training_names if name not in values]
    by_kind = {classify(name)[0]: value for name, value in values.items()}
    if by_kind.get(Kind.SKIPPED) and by_kind.get(Kind.LOSS_SCALE, 1) != 1:
        return
    if len(values) > 1 and set(values) < set(training_names) and all(classify(n)[0] is Kind.LOSS for n in omitted):
        values.update(dict.fromkeys(omitted, math.nan))
