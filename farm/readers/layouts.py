"""Finds a log line's layout: where it holds its step, its rank, its names and their values."""

import re
from bisect import bisect
from dataclasses import dataclass, field

from farm.events import Metrics
from farm.readers.batch_counts import EVAL_WORDS, BatchCount, find_batch_count
from farm.readers.decimal_commas import mark_of
from farm.readers.loads import MENTIONS_KEYS
from farm.readers.numerals import SIZES, read_number
from farm.readers.pairs import (
    PAIR,
    RESULT_KINDS,
    average_span,
    is_measure,
    is_switch,
    name_of,
    parent_keys,
    step_among,
    value_or_broken_average,
    value_span,
)
from farm.readers.plain_text import CURSOR_UP
from farm.readers.records import as_step, eval_name
from farm.readers.unread import blank_names, unread_name
from farm.series.names import HELD_OUT, Kind, classify, direction

_MAX_CACHE_BYTES = 8_000_000
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

# The rank prefixes of torchrun, mpirun and srun, or `[rank 3]` anywhere.
_RANK = re.compile(
    rb"^(?:\S+Z +)?(?:\[(?:default)?(\d+)\]:|\[\d+,(\d+)\]<\w+>:| *(\d+): )|(?i:[\[(]rank[ :=_]*(\d+)(?:/\d+)?[\])])"
)
# A tqdm bar. The groups are its position, its total, the position of a bar with no total, and its postfix.
_BAR = re.compile(rb"(?:%\|[^|]{0,800}\| *(\d+)/(\d+)|(?<![\w.])(\d+)it) \[[\d:]+(?:<[\d:?]+)?, *[^,\]]*([^\]]*)\]")
_MAY_HOLD_A_PAIR = re.compile(rb"[:= '\"\[][-+.]{0,2}(?:0|[nN][aA][nN]|[iI][nN][fF]|[tT]rue|[fF]alse|TRUE|FALSE)|\(")
_SOURCE_FILE = re.compile(r"\.(py|cc|cpp|cu|h|c|go|rs|sh|com|org|net|io)$|^localhost$")
_EVAL_PREFIX = re.compile(
    rb"(?:(?<![\w/.-])(?:%s|sanity checking)|\[test\]|^ *test|\btest(?= set| step| epoch| results))(?![\w/.-])(?! *- )"
    rb"(?:\W+[a-z]+){0,3}\W*$" % EVAL_WORDS,
    re.IGNORECASE,
)
_EVAL_SPLIT = re.compile(rb"\b(?:split|phase|mode|stage)['\"]? *[:=] *['\"]?(?:%s|test)\b" % EVAL_WORDS, re.IGNORECASE)
_EVAL_WORD = re.compile(rb"\b(?:%s|test)\b" % EVAL_WORDS, re.IGNORECASE)
# `Resumed from step 30, loss 1.4` mentions a step, but is not that step's metrics.
_ANNOUNCEMENT = re.compile(
    rb"(?i)\b(?:load|restor|resum|sav)(?:ed|ing) "
    rb"(?:from|at|to|the|a|new|best|checkpoint|model|state|pretrained|training)\b"
    rb"|(?<![\w/.])(?:config|args|arguments|hyperparameters|scheduler|namespace)[:(]"
)
# A command that `set -x` or a launcher has printed, with overrides such as `loss=1 step=500`.
_COMMAND = re.compile(rb"\b(?:python[\d.]*|torchrun|accelerate launch) (?:-\S+ (?:[^-\s]\S* )?)*?(?:-m|\S+\.py) ")
_EVAL_EPOCH = re.compile(f"(?i)(?:{'|'.join(sorted(HELD_OUT))}) epoch")
_KERAS_HEADING = re.compile(rb"(?:^| )Epoch \d+/\d+ *$")
# The step of `55 | loss 2.9 | lr 5e-4`, which has no name.
_LEADING_STEP = re.compile(rb" *(\d{1,15})(?:/\d+)? +\| *")
_OVERFLOW = re.compile(rb"(?i)overflow.{0,80}skipping (?:step|update)")


@dataclass(slots=True)
class Bar:
    position: slice
    total: slice | None
    has_description: bool
    is_nested: bool
    is_eval: bool
    end: int
    is_unmoved: bool
    """True if it shows no rate yet, as in `[00:01<?, ?it/s]`."""


@dataclass(slots=True)
class Layout:
    fields: dict[str, slice] = field(default_factory=dict)
    """The position of each metric's value, by name."""
    kinds: frozenset[Kind] = frozenset()
    has_loss: bool = False
    has_result: bool = False
    """These two follow from `kinds`. They are kept because every line asks for them."""
    epoch_name: str | None = None
    step: slice | None = None
    step_name: str = ""
    step_is_global: bool = False
    step_is_unnamed: bool = False
    step_total: slice | None = None
    """The 100 of `step 5/100`."""
    rounded_to: int = 0
    """The unit of a rounded step: 1000 for `2K`."""
    rank: slice | None = None
    mentions_keys: bool = False
    """True if the line may be part of a report on loading a state dict."""
    blank: bool = False
    overflow: bool = False
    bar: Bar | None = None
    batches: BatchCount | None = None
    is_heading: bool = False
    """True for a line such as `Epoch 2/5`."""
    names_with_digits: list[slice] = field(default_factory=list)
    measures: frozenset[int] = frozenset()
    """Where the values begin that are seldom whole numbers, such as the loss and the learning rate."""
    decimal_mark: bytes = b""
    """A comma if any measure has one, which may yet be a thousands separator."""
    unread: str = ""
    """The name of a result that the line mentions, but whose value could not be read."""
    blanks: list[str] = field(default_factory=list)
    """The names that have a word such as `None` in place of their value."""

    @property
    def gives_events(self) -> bool:
        return bool(self.fields or self.bar or self.blank or self.mentions_keys or self.overflow)

    def metrics(self, line: bytes, rank: int | None, number: int) -> Metrics:
        values = {name: read_number(line[span]) for name, span in self.fields.items()}
        step = None if self.step is None else as_step(read_number(line[self.step]))
        return Metrics(values=values, step=step, rank=rank, line=number, recounted=self.step_is_unnamed)


class LayoutCache:
    """Lines that differ only in their digits share a layout, so the slow search runs once for all of them."""

    def __init__(self, step_name: str | None) -> None:
        self._step_name = step_name
        self._layouts: dict[tuple[bytes, ...], Layout | None] = {}
        self._bytes = 0

    def get(self, line: bytes) -> Layout | None:
        """Returns None for a line that holds nothing of interest."""
        key = line.translate(_DIGITS_TO_ZERO)
        layout = self._lookup((key,), line)
        if layout and layout.names_with_digits:
            # `top1` and `top5` give the same key, but are different names.
            return self._lookup((key, *(line[span] for span in layout.names_with_digits)), line)
        return layout

    def _lookup(self, key: tuple[bytes, ...], line: bytes) -> Layout | None:
        if key not in self._layouts:
            self._bytes += len(line) + 400
            if self._bytes > _MAX_CACHE_BYTES:
                self._layouts, self._bytes = {}, 0
            self._layouts[key] = _find_layout(line, self._step_name)
        return self._layouts[key]


def _find_bar(line: bytes) -> re.Match[bytes] | None:
    # Past the last bracket, each start of a bar would be followed to the end of the line in vain.
    return _BAR.search(line, 0, line.rfind(b"]") + 1)


def is_whole_bar(line: bytes) -> bool:
    bar = _find_bar(line)
    return bar is not None and not line[bar.end() :].strip()


def _find_layout(line: bytes, step_name: str | None) -> Layout | None:
    text = line.replace(b"\t", b" ")
    if not text.strip():
        return Layout(blank=True) if line.startswith(b"    ") else None
    layout = Layout(mentions_keys=bool(MENTIONS_KEYS.search(text.lower())), overflow=bool(_OVERFLOW.search(text)))
    if rank := _RANK.search(text, 0, 200):
        layout.rank = slice(*rank.span(rank.lastindex or 0))
        text = text[: rank.start()] + b" " * len(rank[0]) + text[rank.end() :]
    if command := _COMMAND.search(text, 0, 1000):
        text = text[: command.start()]
    is_eval = False
    if bar := _find_bar(text):
        description = text[: bar.start()].rstrip(b"0123456789 ").strip()
        is_eval = bool(_EVAL_PREFIX.search(re.sub(rb"\d", b"", description[-200:])))
        nested = line.startswith(CURSOR_UP.encode(), bar.end())
        total = slice(*bar.span(2)) if bar[2] else None
        position, is_unmoved = slice(*bar.span(1 if total else 3)), b", ?" in bar[0]
        layout.bar = Bar(position, total, bool(description), nested, is_eval, bar.end(), is_unmoved)
        text = text[: bar.start()].ljust(bar.start(4)) + bar[4]
        layout.mentions_keys = False
    rest = text
    if _MAY_HOLD_A_PAIR.search(text.translate(_DIGITS_TO_ZERO)):
        rest = _find_pairs(layout, text, step_name, is_eval)
        layout.is_heading = layout.kinds == {Kind.EPOCH} and bool(_KERAS_HEADING.search(text))
    name = unread_name(rest, lacks_loss=bool(layout.step) and not layout.kinds & {Kind.LOSS, Kind.EVAL_LOSS})
    layout.unread = name if name and not _ANNOUNCEMENT.search(text, 0, 200) else ""
    layout.blanks = blank_names(rest) if layout.step or layout.fields else []
    return layout if layout.gives_events or layout.unread or layout.blanks else None


def _find_pairs(layout: Layout, text: bytes, step_name: str | None, is_eval: bool) -> bytes:
    """Fills in the layout, and returns the text with NULs in place of the pairs that were read."""
    pairs: dict[str, re.Match[bytes]] = {}
    rest = bytearray(text)
    eval_words = [each.start() for each in _EVAL_WORD.finditer(text)]
    parent_at = parent_keys(text)
    for match in PAIR.finditer(text):
        group = next(group for group in ("quoted", "cell", "word", "spaced") if match[group])
        name, parent = name_of(match[group]), parent_at(match.start())
        if not (_SOURCE_FILE.search(name) or re.search(r"\d\dT\d\d$", name) or is_switch(name, match)):
            if name in pairs and bisect(eval_words, pairs[name].end()) < bisect(eval_words, match.start() - 1):
                name = f"eval/{name}"
            elif parent.lower() in HELD_OUT and direction(name) != "both":
                name = eval_name(name)
            elif parent and name in pairs:
                name = f"{parent}/{name}"
            if pairs.setdefault(name, match) is match:
                rest[match.start() : match.end()] = bytes(len(match[0]))
            if re.search(r"\d", name):
                layout.names_with_digits.append(slice(*match.span(group)))
    if not pairs:
        return text
    prefix = text[: next(iter(pairs.values())).start()][-200:]
    if _ANNOUNCEMENT.search(prefix):
        return b""
    is_eval = is_eval or bool(_EVAL_PREFIX.search(prefix) or _EVAL_SPLIT.search(text))
    if _EVAL_EPOCH.fullmatch(first := next(iter(pairs))):
        del pairs[first]
        is_eval = True
    if (step := step_among(pairs, step_name)) is not None:
        match = pairs.pop(step)
        is_eval = is_eval or not HELD_OUT.isdisjoint(step.lower().split())
        layout.step, layout.step_name, layout.step_is_global = value_span(match), step, "global" in step.lower()
        layout.rounded_to = int(SIZES[match["size"]]) if match["size"] and not match["exact"] else 0
        if match["total"]:
            layout.step_total = slice(match.start("total") + 1, match.end("total"))
    for name in [name for name in pairs if name.lower() in ("rank", "global_rank", "pid", "local_rank")]:
        match = pairs.pop(name)
        if layout.rank is None and name.lower() in ("rank", "global_rank") and match["value"].isdigit():
            layout.rank = slice(*match.span("value"))
    spans = {name: value_or_broken_average(text, match) for name, match in pairs.items()}
    if layout.step is None and step_name is None and not layout.bar:
        layout.batches = find_batch_count(text)
    if layout.batches and layout.batches.style == "evaluation":
        # Such lines also time the loader and the model. Only measures of quality are kept, as averages so far.
        suffix, is_eval = " ema" if "ema" in layout.batches.spans else "", True
        spans = {name + suffix: average_span(text, pairs[name]) for name in pairs if direction(name) != "both"}
    layout.fields = {eval_name(name) if is_eval else name: span for name, span in spans.items()}
    layout.kinds = frozenset(classify(name)[0] for name in layout.fields)
    layout.epoch_name = next((name for name in layout.fields if classify(name)[0] is Kind.EPOCH), None)
    layout.measures = frozenset(span.start for name, span in layout.fields.items() if is_measure(name))
    layout.has_loss, layout.has_result = Kind.LOSS in layout.kinds, bool(layout.kinds & RESULT_KINDS)
    if layout.has_loss and not (layout.step or layout.batches or layout.bar or step_name):
        leading = _LEADING_STEP.fullmatch(text, 0, len(prefix))
        layout.step, layout.step_is_unnamed = (slice(*leading.span(1)), True) if leading else (None, False)
    if layout.has_result:
        layout.decimal_mark = mark_of(text, layout.measures)
    return bytes(rest)
