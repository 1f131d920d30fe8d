"""Reads the records of one table or JSON file, and accounts for each record and value that it leaves out."""

import math
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from farm.events import Blank, Event, Metrics, Notice
from farm.readers.base import Row
from farm.readers.cells import is_empty
from farm.readers.log import LogReader
from farm.readers.missing_losses import MissingLosses
from farm.readers.records import MESSAGE_NAMES, as_step, is_split, record_event, step_name_among, unwrapped
from farm.series.names import CACHED_NAMES, Kind, classify, is_whole_loss, words_of
from farm.util.errors import InputError
from farm.util.masking import shorten
from farm.util.text import show_names

_METRIC_COLUMNS = ("tag", "metric", "metric name", "key", "variable", "name")
_VALUE_COLUMNS = ("value", "metric value")
_RUN_COLUMN = re.compile(r"((wandb|mlflow) )?run( (id|uuid|name|dir|number))?")
_VARIANT_COLUMN = re.compile(r"(exp|experiment|trial|job|model|config|variant|version|seed|fold|dir)( (id|name))?|name")
_MUST_BE_NUMBERS = (Kind.LOSS, Kind.EVAL_LOSS, Kind.GRAD_NORM, Kind.LR)
_COLLECTORS_FIELD = re.compile(r"@?(time|timestamp|ingestionTime|ts|date|level|levelno|lineno|pid|v)", re.IGNORECASE)
# A name such as `focal_2.0` is no attempt at a number.
_DAMAGED_NUMBER = re.compile(r"#|(?![A-Za-z][\w.+-]*$).*\d[.,]\d")
_FLAGS = ("true", "false")
_LONGEST_LABEL = 200


def is_run_column(name: str) -> bool:
    return bool(_RUN_COLUMN.fullmatch(" ".join(words_of(name))))


@lru_cache(maxsize=CACHED_NAMES)
def may_name_run(name: str) -> bool:
    """True for a column such as `run`, `seed` or `model`."""
    return is_run_column(name) or bool(_VARIANT_COLUMN.fullmatch(" ".join(words_of(name))))


def long_form(names: Collection[str], named: Collection[str]) -> tuple[str, str] | None:
    """If one column names each row's metric and another holds its value, returns those two."""
    columns = {name.lower().replace("_", " "): name for name in names}
    value = next((columns[each] for each in _VALUE_COLUMNS if each in columns), None)
    metric = next((columns[each] for each in _METRIC_COLUMNS if each in columns), None)
    if not value or not metric or value in named or any(classify(name)[0] is Kind.LOSS for name in names):
        return None
    return metric, value


class RecordReader:
    def __init__(self, step_name: str | None, named: Collection[str] = ()) -> None:
        self._step_name, self._named = step_name, named
        self._log: LogReader | None = None
        self._labels: dict[str, str] = {}
        """The labels of records that had no values, which hold for the next row."""
        self._numeric: set[str] = set()
        self._first_text: dict[str, tuple[str, int | None]] = {}
        self._missing_losses = MissingLosses()
        self._blank_losses: set[str] = set()
        self._left_out: dict[str, tuple[int, list[int]]] = {}
        """For each reason, how often it applied, and its first lines."""

    def skip(self, line: int | None, reason: str) -> None:
        self.mention(line, f"not read ({reason})")

    def mention(self, line: int | None, what: str) -> None:
        count, lines = self._left_out.get(what, (0, []))
        self._left_out[what] = count + 1, [*lines, line] if line and count < 5 else lines

    def close(self) -> list[Event]:
        events = self._log.close() if self._log else []
        events += [Blank(name=name) for name in sorted(self._blank_losses - self._numeric)]
        for what, (count, lines) in self._left_out.items():
            more = f" and {count - len(lines):,} more" if count > len(lines) else ""
            noun = ("line" if lines else "record") + "s" * (count > 1)
            where = f"{noun} {show_names(map(str, lines))}{more}" if lines else f"{count:,} {noun}"
            events.append(Notice(message=f"{where}: {what}"))
        return events

    def read(
        self,
        record: dict[str, Any],
        line: int | None,
        labels: dict[str, str] | None = None,
        *,
        is_heading: bool = False,
    ) -> list[Event]:
        """`record` has numbers in place of the text that is one. An empty cell is empty text, and a null is None.

        A heading describes the records that follow it, so it need have no values.
        """
        record = unwrapped(record)
        self._labels |= self._labels_of(record) | (labels or {})
        events: list[Event] = []
        if has_message := self.has_message(record):
            events = self._read_message(record, line)
            record = {name: value for name, value in record.items() if not _COLLECTORS_FIELD.fullmatch(name)}
        self._check_text(record, line)
        events += self._read_missing_losses(record, line)
        for event in record_event(record, self._step_name, line):
            assert isinstance(event, Metrics)
            return [*events, self._row(event)]
        if not has_message and not is_heading:
            self.skip(line, "it has no values")
        return events

    def _row(self, event: Metrics) -> Row:
        labels, self._labels = self._labels, {}
        return Row(
            values=event.values,
            step=event.step,
            rank=event.rank,
            source="file",
            line=event.line,
            recounted=event.recounted,
            labels=labels,
        )

    def _labels_of(self, record: dict[str, Any]) -> dict[str, str]:
        labels: dict[str, str] = {}
        for name, value in record.items():
            if isinstance(value, str):
                if name and not is_empty(value) and not is_split(name):
                    labels[name] = shorten(value, _LONGEST_LABEL)
            elif isinstance(value, float) and may_name_run(name):
                labels[name] = f"{value:.15g}"
            elif isinstance(value, dict):
                labels |= {f"{name}/{inner}": text for inner, text in self._labels_of(value).items()}
        return labels

    def _message_name(self, record: dict[str, Any]) -> str | None:
        return next((name for name in record if name.lower() in MESSAGE_NAMES and isinstance(record[name], str)), None)

    def has_message(self, record: dict[str, Any]) -> bool:
        """True if the record wraps a line of a log, and has no well-known metric of its own."""
        if self._message_name(record) is None:
            return False
        filled = [name for name, value in record.items() if value != ""]
        return all(classify(name)[0] in (Kind.OTHER, Kind.EPOCH) for name in filled)

    def _read_message(self, record: dict[str, Any], line: int | None) -> list[Event]:
        name = self._message_name(record) or ""
        # Docker keeps each line's own end, and splits a long line over several records.
        end = "" if name == "log" and len(record[name].encode(errors="replace")) == 16384 else "\n"
        step = record.get(step_name_among(record, self._step_name) or "")
        events = self.read_log((record[name].removesuffix("\n") + end).encode(errors="replace"), line)
        for event in events:
            if isinstance(event, Metrics) and event.step is None and isinstance(step, float):
                event.step = as_step(step)
        return events

    def read_log(self, text: bytes, line: int | None) -> list[Event]:
        self._log = self._log or LogReader(step_name=self._step_name)
        self._log.line = line or 0
        return [self._row(event) if isinstance(event, Metrics) else event for event in self._log.feed(text)]

    def _check_text(self, record: dict[str, Any], line: int | None) -> None:
        """A column of text is no metric, whatever its name. Text among a metric's numbers is a damaged value."""
        has_step = isinstance(record.get(step_name_among(record, self._step_name) or ""), float)
        for name, value in record.items():
            if isinstance(value, float):
                self._numeric.add(name)
                if name in self._first_text:
                    self._damaged(name, *self._first_text.pop(name))
            elif isinstance(value, str | list) and not is_empty(text := str(value)) and text.lower() not in _FLAGS:
                if name in self._numeric or (is_whole_loss(name) and _DAMAGED_NUMBER.match(text)):
                    self._damaged(name, shorten(text, 60), line)
                elif has_step:
                    # A record with no step may hold the settings, where `loss` is the name of a function.
                    self._first_text.setdefault(name, (shorten(text, 60), line))

    def _damaged(self, name: str, text: str, line: int | None) -> None:
        if classify(name)[0] in _MUST_BE_NUMBERS or name in self._named:
            raise InputError(f"{f'line {line}: ' if line else ''}{text!r} under {name!r} is not a number")
        if not may_name_run(name):
            self.mention(line, f"the text under {name!r} was not read")

    def _read_missing_losses(self, record: dict[str, Any], line: int | None) -> list[Event]:
        events: list[Event] = []
        for name, is_usual in self._missing_losses.read(record):
            self._blank_losses.add(name)
            if record[name] is not None:
                if is_usual:
                    self.mention(line, f"the empty {name} was taken as not logged, though pandas saves NaN in that way")
            elif is_usual:
                record[name] = math.nan
                events.append(Notice(message=f"a null {name} was taken as NaN, since the records before it had one"))
            else:
                message = f"a null {name} was taken as not logged, though some JSON writers turn NaN into null"
                events.append(Notice(message=message))
        return events
