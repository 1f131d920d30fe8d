"""Turns the bytes of one log into events. The events are the same however the bytes are split into chunks."""

import math
import re
from collections.abc import Sequence

from farm.events import Event, Notice
from farm.readers.boxed_table import BoxedTable
from farm.readers.columns import Columns
from farm.readers.decimal_commas import DecimalCommas
from farm.readers.layouts import Layout, LayoutCache, is_whole_bar
from farm.readers.numerals import read_number
from farm.readers.pairs import is_measure
from farm.readers.plain_text import CURSOR_UP, plain_lines
from farm.readers.quoted_source import QuotedSource
from farm.readers.rank_reader import RankReader, has_metrics, pop_sync_flags
from farm.readers.records import as_step
from farm.readers.unread import UnreadLines
from farm.readers.wrappers import Unwrapper, without_prefix
from farm.series.names import classify
from farm.util.text import decode_text, strip_terminal_codes, text_decoder

MAX_LINE = 65_536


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
        self._ranks: dict[int | None, RankReader] = {}
        self._decode = text_decoder()
        self._unwrapper = Unwrapper(MAX_LINE)
        self._columns = Columns()
        self._commas = DecimalCommas()
        self._unread = UnreadLines()
        self._source = QuotedSource()
        self._partial_line = self._as_written = ""
        self._noted_long_line = False
        self._named_step = b""
        """The step of the latest line that named its loss, as it was written."""

    def feed(self, data: bytes) -> list[Event]:
        text = self._partial_line + self._decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._partial_line = text[end : end + MAX_LINE + 1]
        events: list[Event] = []
        for number, line in enumerate(text[:end].split("\n"), self.line):
            self.line = number
            for redraw in line.split("\r"):
                if redraw:
                    self._as_written = redraw = redraw[: MAX_LINE + 1]
                    for inner in self._unwrapper.read(redraw):
                        is_plain = inner.isascii() and inner.isprintable() and len(inner) <= MAX_LINE
                        events += self._read(inner) if is_plain else self._read_lines([inner])
        return events

    @property
    def holds_back(self) -> bool:
        """True if some output is waiting for what follows it. Call `idle` if nothing follows."""
        return bool(self._partial_line) or any(rank.trainer.pending or rank.loads.open for rank in self._ranks.values())

    def idle(self) -> list[Event]:
        """Returns the events that were held back, now that the pipe has gone quiet."""
        drawn = plain_lines(self._partial_line)
        events = self._read_partial_line() if drawn and is_whole_bar(drawn[-1].encode(errors="replace")) else []
        for rank in self._ranks.values():
            events += rank.trainer.flush()
            if not rank.loads.awaits_keys:
                events += rank.loads.flush()
        return events

    def close(self) -> list[Event]:
        events = self._read_partial_line() + self._read_lines(self._unwrapper.close())
        for rank in self._ranks.values():
            events += rank.close()
        return events + self._unread.close()

    def _read_partial_line(self) -> list[Event]:
        line = self._as_written = self._partial_line
        self._partial_line = ""
        return self._read_lines(self._unwrapper.read(line)) if line else []

    def _read_lines(self, lines: list[str]) -> list[Event]:
        events: list[Event] = []
        for line in lines:
            if len(line) > MAX_LINE:
                line = line[:MAX_LINE].rpartition(" ")[0]
                if not self._noted_long_line:
                    self._noted_long_line = True
                    events.append(Notice(message=f"only the first {MAX_LINE:,} characters of a line are read"))
            for plain in plain_lines(line):
                events += self._read(plain)
        return events

    def _read(self, whole: str, follows_bar: bool = False) -> list[Event]:
        text = without_prefix(whole)
        if not text:
            return []
        line = text.encode("utf-8", "replace")
        if self._source.holds(text):
            # Another process may have printed a real line just there, so one that looks real is mentioned.
            quoted = self._layouts.get(line)
            looks_real = quoted and quoted.step and quoted.has_result
            return self._unread.note("what looks like quoted source", text, self.line) if looks_real else []
        table = self._table.read(line, self.line)
        if table is not None and not self._patterns:
            return table
        layout = self._layouts.get(line)
        events: list[Event] = []
        if layout is None or not (layout.has_result or layout.bar):
            if row := self._read_row(text, events):
                line, layout = row, self._layouts.get(row)
        elif layout.step and layout.has_loss:
            self._named_step = line[layout.step]
        if layout and layout.decimal_mark == b".":
            self._commas.mark = b"."
        elif layout and b"," in (layout.decimal_mark, self._commas.mark):
            events += self._commas.decide(line, layout.measures if layout.decimal_mark else (), layout.kinds, self.line)
            line = self._commas.with_points(line, layout.measures, layout.step.start if layout.step else None)
            layout = self._layouts.get(line)
        if self._patterns and (matched := self._read_patterns(layout or Layout(), line, whole, text)):
            return events + matched
        if layout is None:
            return events
        if layout.unread or layout.blanks:
            events += self._unread.note_blanks(layout.blanks)
            events += self._unread.note(repr(layout.unread), text, self.line) if layout.unread else []
            if not layout.gives_events:
                return events
        rank = self._rank_of(layout, line)
        if rank not in self._ranks:
            self._ranks[rank] = RankReader(rank, self._from_step)
        events += self._ranks[rank].read(layout, line, self.line)
        if layout.bar and not follows_bar:
            # A bar ends with no newline, so the next output may follow it on the same line.
            rest = line[layout.bar.end :].removeprefix(CURSOR_UP.encode())
            if rest and not is_whole_bar(rest) and b"%|" not in rest:
                events += self._read(decode_text(rest), follows_bar=True)
        return events

    def _read_row(self, text: str, notices: list[Event]) -> bytes | None:
        """Returns a row under a header as a line of names and values, and None for any other line."""
        row = self._columns.read(text)
        if row is None:
            if self._columns.unread and not self._patterns:
                notices += self._unread.note("the row", text, self.line)
            return None
        line = row.encode(errors="replace")
        layout = self._layouts.get(line) if self._named_step else None
        step = line[layout.step] if layout and layout.step and layout.has_loss else None
        if step and read_number(step) <= read_number(self._named_step):
            # A table that sums up the run would pass for a second epoch.
            notices += self._unread.note("the row of an earlier step", text, self.line)
            return None
        return line

    def _rank_of(self, layout: Layout, line: bytes) -> int | None:
        return self._rank if layout.rank is None or self._rank is not None else int(line[layout.rank][:6])

    def _read_patterns(self, layout: Layout, line: bytes, whole: str, text: str) -> list[Event]:
        """Applies the user's patterns. Their values are added to those that the line gives by itself."""
        # A pattern may have been written for the line with its prefix, or with its own spaces, colons and wrapper.
        forms, self._as_written = dict.fromkeys((whole, text, strip_terminal_codes(self._as_written))), ""
        groups: dict[str, str] = {}
        for pattern in self._patterns:
            if match := next(filter(None, map(pattern.search, forms)), None):
                groups |= {name: plain_lines(group)[0].strip() for name, group in match.groupdict().items() if group}
        step_name, events, values = self._step_name or "step", [], {}
        for name, group in groups.items():
            written = group.encode(errors="replace")
            if is_measure(name):
                events += self._commas.decide(written, [0], [classify(name)[0]], self.line)
            measures, step_at = ((), 0) if name == step_name else ((0,), None)
            try:
                values[name] = read_number(self._commas.with_points(written, measures, step_at))
            except ValueError:
                events += self._unread.note(repr(name), text, self.line) if is_measure(name) else []
        step = as_step(values.pop(step_name, math.nan))
        if not values:
            return events
        event = layout.metrics(line, self._rank_of(layout, line), self.line)
        event.values |= values
        event.step = event.step if step is None else step
        events += pop_sync_flags(event, values.get("epoch"))
        return [*events, event] if has_metrics(event) else events
