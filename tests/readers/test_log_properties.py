"""Seeded properties of the log reader: no input gives a traceback, and no row is lost without a word."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.events import Metrics, Notice
from farm.readers.log import LogReader
from tests.readers.test_log import read, steps_and_losses
from tests.readers.test_saved_logs import ALIGNED, BOX, TIME, WRAPPERS, each_line

SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)
LOSSES = st.lists(st.integers(-99_999, 99_999).map(lambda number: number / 10_000), min_size=1, max_size=6)
FORMS = [
    ("", "step={} loss={}"),
    ("", "step {} | loss {} | lr 3e-4"),
    ("", "{{'step': {}, 'loss': {}}}"),
    ("  step      loss\n", "{:6}  {:>8}"),
    ("| step | loss |\n", "| {} | {} |"),
]
DRESSES = [
    lambda line: line,
    lambda line: line.replace(".", ","),
    lambda line: line.replace("-", "\u2212"),
    lambda line: line.replace(" ", "\xa0"),
    lambda line: line.replace(" ", "\x1b(B\x1b[m "),
]
JUNK = [*"|=:,.-+ \t'\"([#?\xa0\u2212\ufffd\x1b\0e1x", "\x1b[", "\x1b]", "nan", "None", "K", "1.#INF", ",000", ".000", " 000", "/"]  # fmt: skip


def log_of(form, losses):
    header, line = form
    return header + "".join(line.format(step, f"{loss:.4f}") + "\n" for step, loss in enumerate(losses, 1))


@SEEDED
@given(LOSSES, st.sampled_from(FORMS), st.lists(st.sampled_from(DRESSES), max_size=3), st.sampled_from([str, *WRAPPERS.values()]))  # fmt: skip
def test_every_row_is_read_however_it_is_dressed_and_wrapped(losses, form, dresses, wrapper):
    log = log_of(form, losses)
    for dress in dresses:
        log = dress(log)
    assert steps_and_losses(each_line(wrapper, log)) == list(enumerate(losses, 1))


@SEEDED
@given(LOSSES, st.sampled_from(FORMS), st.lists(st.sampled_from(JUNK), max_size=4).map("".join))
def test_a_row_whose_loss_is_damaged_is_read_or_mentioned(losses, form, damaged):
    blank_cell = form[0] and damaged.strip("\0\x1b[] \t\xa0") in ("", "-", "\u2212", "--", "None")
    events = read(log_of(form, losses) + form[1].format(len(losses) + 1, damaged) + "\n")
    rows = sum(isinstance(event, Metrics) and "loss" in event.values for event in events)
    assert rows > len(losses) or any(isinstance(event, Notice) for event in events) or blank_cell
    assert rows >= len(losses)


PIECES = [*JUNK, ALIGNED, BOX, "\n", "\r", "\b", "step", "loss", "epoch", "rank", "true", "9" * 30, "2,5", "1it [00:01, 2it/s", "]", "\x1b[A"]  # fmt: skip
PIECES += [f"{TIME} stdout P ", f"{TIME} stdout F ", '{"log": "', '{"MESSAGE": [', '\\ud800', '\\n', '"}', "]}", "step=1 loss="]  # fmt: skip


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.integers(1, 40), st.booleans())
def test_nothing_crashes_and_the_size_of_the_chunks_changes_nothing(text, size, has_pattern):
    patterns = [r"(?P<step>\S*) (?P<loss>\S*)"] * has_pattern
    data, reader = text.encode(), LogReader(patterns)
    events = [event for start in range(0, len(data), size) for event in reader.feed(data[start : start + size])]
    assert repr(events + reader.close()) == repr(read(data, patterns=patterns))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("start", "unit", "end"),
    [
        ("loss:", " ", "x"),
        ("loss=", "1", "z"),
        ("1it [00:01,", " ", ""),
        ("", "1 ", "x 1it [00:01, a]"),
        ("", "1it [00:01, a]x ", ""),
        ("", "a=1 ", ""),
        ("", "missing keys: [", ""),
        ("", "\x1b]", ""),
    ],
)
def test_the_line_after_a_long_one_is_read(start, unit, end):
    assert steps_and_losses(start + unit * (64_000 // len(unit)) + end + "\nstep=1 loss=2\n")[-1] == (1, 2)
