"""Gives steps to the lines that one rank printed, whichever way the script counts them."""

import math

from farm.events import Event, Metrics, Sync
from farm.readers.bars import BarValues, TrainerSteps
from farm.readers.batch_counts import BatchCount
from farm.readers.batches import EpochBatches
from farm.readers.keras_bar import KerasBar
from farm.readers.layouts import Bar, Layout
from farm.readers.loads import LoadReader
from farm.readers.pairs import RESULT_KINDS
from farm.readers.steps import RankDuplicates, StepCounter
from farm.series.names import Kind, classify
from farm.util.text import decode_text

_EVAL_KINDS = frozenset((Kind.EVAL_LOSS, Kind.EVAL))


class RankReader:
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
        if self._rich_step is not None and event.step is None and line.startswith(b" " * 20):
            event.step = self._rich_step
            return [event]
        self._rich_step = None
        if layout.bar:
            return self._read_bar(layout, layout.bar, line, event)
        if layout.batches:
            return self.loads.flush() + self._read_batch_count(layout, layout.batches, line, event)
        if layout.overflow:
            return [Metrics(values={"overflow": 1.0}, rank=self._rank, line=number)]
        if layout.mentions_keys and not layout.has_result:
            events = self.loads.read(decode_text(line), number)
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
        if layout.has_loss:
            self._training_names = tuple(layout.fields)
        if count.style != "training":
            return self._keras.read(event, position, total or None, is_summary=count.style == "keras summary")
        events = self._batches.flush()
        if layout.kinds & _EVAL_KINDS and not layout.has_loss:
            return events + self._batches.evaluate(event, position)
        event.step = self._batches.training_step(epoch, position, total)
        self._steps.note(event.step)
        return [*events, *pop_sync_flags(event, epoch), event]

    def _read_bar(self, layout: Layout, bar: Bar, line: bytes, event: Metrics) -> list[Event]:
        position = int(line[bar.position][:15])
        events = [] if bar.has_description or bar.is_nested else self.trainer.draw(position)
        total = int(line[bar.total][:15]) if bar.total else None
        if layout.has_result and not bar.is_eval:
            epoch = event.values[layout.epoch_name] if layout.epoch_name else self._heading_epoch
            events += self.loads.flush() + self._bar.read(event, position, total, epoch, bar.is_unmoved)
        elif not position and not bar.is_eval:
            self._bar.begin(total)
        return events

    def _read_values(self, layout: Layout, line: bytes, event: Metrics) -> list[Event]:
        events: list[Event] = []
        epoch = event.values[layout.epoch_name] if layout.epoch_name else None
        if event.step is not None and layout.rounded_to:
            event.step = self._steps.unrounded(event.step, layout.rounded_to, event.values)
        elif layout.step_name in self._training_names and layout.kinds & _EVAL_KINDS and not layout.has_loss:
            # The training lines show this count beside their step, so it counts something else, such as batches.
            event.recounted, event.step = event.step != self._steps.last, self._steps.last
        elif event.step is not None:
            event.step = self._global_step(event.step, layout, line, event.values, events)
            self._steps.note(event.step)
        if event.step is None and layout.kinds == {Kind.EPOCH}:
            self._heading_epoch = epoch
        elif layout.has_loss:
            self._training_names = tuple(layout.fields)
        elif event.step is not None and Kind.GRAD_NORM in layout.kinds:
            _restore_omitted_loss(event.values, self._training_names)
        if Kind.SYNC in layout.kinds:
            events += pop_sync_flags(event, epoch)
            if not has_metrics(event):
                return events
        if event.step is not None:
            return [*events, event]
        if epoch is not None and line.rstrip().endswith(b"}") and b"'epoch': " in line:
            return events + self.trainer.read(event)
        if layout.has_loss and self._rank is None:
            return events + self._duplicates.read(event)
        if not layout.has_result and not self._training_names:
            # Before training begins, `lr=0.1` is a setting being printed.
            event.values = {name: value for name, value in event.values.items() if classify(name)[0] is Kind.OTHER}
        return [*events, event] if event.values else events

    def _global_step(
        self, step: int, layout: Layout, line: bytes, values: dict[str, float], notices: list[Event]
    ) -> int:
        """Converts a printed step, which may restart each epoch, to one that counts from the start of the run."""
        steps, results = self._steps, layout.kinds & RESULT_KINDS
        total = int(line[layout.step_total][:15]) if layout.step_total else None
        if layout.epoch_name and layout.kinds & {Kind.LOSS, Kind.SYNC} and not layout.step_is_global:
            return steps.across_epochs(step, values[layout.epoch_name], total)
        if results and results <= _EVAL_KINDS:
            return steps.of_evaluation(steps.restarts.place(step))
        if layout.has_loss and not layout.epoch_name:
            if self._heading_epoch is None:
                return steps.restarts.follow(step, values, notices)
            return step if layout.step_is_global else steps.across_epochs(step, self._heading_epoch, total)
        return steps.restarts.place(step)


def pop_sync_flags(event: Metrics, epoch: float | None) -> list[Event]:
    """Moves the gradient-accumulation flags out of the metrics, into events of their own."""
    names = [name for name in event.values if classify(name)[0] is Kind.SYNC]
    flags = [bool(event.values.pop(name)) for name in names]
    return [Sync(boundary=flag, step=event.step, epoch=epoch, rank=event.rank, line=event.line) for flag in flags]


def has_metrics(event: Metrics) -> bool:
    return any(classify(name)[0] is not Kind.EPOCH for name in event.values)


def _restore_omitted_loss(values: dict[str, float], training_names: tuple[str, ...]) -> None:
    """Megatron-LM omits a NaN loss from its line. Puts it back, unless loss scaling skipped the step."""
    omitted = [name for name in training_names if name not in values]
    by_kind = {classify(name)[0]: value for name, value in values.items()}
    if by_kind.get(Kind.SKIPPED) and by_kind.get(Kind.LOSS_SCALE, 1) != 1:
        return
    if len(values) > 1 and set(values) < set(training_names) and all(classify(n)[0] is Kind.LOSS for n in omitted):
        values.update(dict.fromkeys(omitted, math.nan))
