"""Splits the rows of a saved file into its runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import mean

from farm.readers.base import SECTION, Row
from farm.readers.record_reader import is_run_column, may_name_run
from farm.readers.row_order import MainRows, has_each_place_once, in_step_order
from farm.readers.row_store import MAX_RUNS, Labels, RowStore
from farm.series.names import Kind, classify

_SORTED = "the rows were not in the order of their steps, and were sorted"


@dataclass
class Run:
    rows: Sequence[int]
    labels: dict[str, str] = field(default_factory=dict)
    """What tells it from the file's other runs."""
    notices: list[str] = field(default_factory=list)


def split_runs(store: RowStore, loss: str | None) -> list[Run]:
    runs = []
    for labelled in (run for each in _split_by_labels(store, loss) for run in _split_by_settings(store, each, loss)):
        parts = _split_at_restarts(store, labelled.rows, loss)
        for number, rows in enumerate(parts, 1):
            run = Run(rows, labelled.labels | ({"part": str(number)} if len(parts) > 1 else {}), [*labelled.notices])
            if len(parts) > 1 and (line := store.line(rows[0])):
                run.notices.append(f"the steps start again within the file; this run begins at line {line}")
            run.rows, was_disordered = in_step_order(store, rows, loss)
            if was_disordered:
                run.notices.append(_SORTED)
            runs.append(run)
    if len(runs) > MAX_RUNS:
        raise store.too_many_runs()
    return runs


def _group(run: Run, columns: Sequence[str], texts: Iterable[tuple[str, ...]]) -> list[Run]:
    """Makes a run of the rows that have the same texts in the columns. `texts` has an entry for each row."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for row, key in zip(run.rows, texts, strict=True):
        groups.setdefault(key, []).append(row)
    return [Run(rows, run.labels | dict(zip(columns, key, strict=True)), run.notices) for key, rows in groups.items()]


def _split_by_labels(store: RowStore, loss: str | None) -> list[Run]:
    everything = range(len(store))
    varied = {column: labels for column, labels in store.labels.items() if column != SECTION and len(labels.ids) > 2}
    if not varied:
        return [Run(everything)]
    curve = MainRows(store, everything, loss, any_name=True)
    columns = [column for column, labels in varied.items() if _separates_runs(column, labels, curve, len(store))]
    texts = zip(*(varied[column].texts(everything) for column in columns), strict=True)
    runs = _group(Run(everything), columns, texts) if columns else []
    if len(runs) < 2:
        message = "the runs in its column {!r} follow one another's steps, and were taken as one run"
        return [Run(everything, notices=[message.format(column) for column in varied if is_run_column(column)])]
    # Rows above the first label, such as settings, belong to no run of their own.
    if not any(runs[0].labels.values()) and runs[0].rows[-1] < curve.rows[0]:
        above = runs.pop(0)
        runs[0].rows = [*above.rows, *runs[0].rows]
    return runs


def _separates_runs(column: str, labels: Labels, curve: MainRows, rows: int) -> bool:
    """True if the column's values cover the same steps. Those of a resumed run, or of a clock, follow one another."""
    groups: dict[int, list[int]] = {}
    for index, row in enumerate(curve.rows):
        groups.setdefault(labels.id_at(row), []).append(index)
    if len(groups) < 2:
        return False
    are_long = len(curve.rows) >= 3 * len(groups)
    if not curve.places:
        # W&B's table of runs has one row for each, under `Name`.
        return is_run_column(column) or column == "Name" or (are_long and may_name_run(column))
    spans = sorted(sorted(curve.places[index] for index in group) for group in groups.values())
    if is_run_column(column) or (are_long and may_name_run(column)):
        return any(later[0] < span[len(span) // 2] or later[0] == span[0] for span, later in pairwise(spans))
    # Any other column must give whole runs: each from the first step, and none a later epoch of another.
    if not are_long or spans[0][0] != spans[-1][0] or any(labels.id_at(row) not in groups for row in range(rows)):
        return False
    first, second = (curve.values([curve.rows[index] for index in group]) for group in list(groups.values())[:2])
    one_after_another = sum(1 for _ in groupby(map(labels.id_at, curve.rows))) == len(groups)
    return not one_after_another or _starts_over(first, second) is not False


def _split_by_settings(store: RowStore, run: Run, loss: str | None) -> list[Run]:
    """Finds the runs whose rows alternate, and which only a number such as the learning rate tells apart."""
    curve = MainRows(store, run.rows, loss)
    start = min(curve.places, default=None)
    first_rows = [row for row, place in zip(curve.rows, curve.places, strict=False) if place == start]
    if len(first_rows) < 2 or len(curve.rows) < 3 * len(first_rows):
        return [run]
    firsts = [event.values for event in store.events(first_rows) if isinstance(event, Row)]
    columns = []
    for name in firsts[0]:
        choices = {values.get(name) for values in firsts}
        # A count from 0 or 1 numbers the micro-batches or the devices of one run.
        is_count = choices in ({*range(len(choices))}, {*range(1, len(choices) + 1)})
        may_be_setting = len(choices) > 1 and not is_count and classify(name)[0] in (Kind.LR, Kind.OTHER)
        if may_be_setting and all(store.value(row, name) in choices for row in curve.rows):
            columns.append(name)

    def settings(row: int) -> tuple[str, ...]:
        return tuple("" if (value := store.value(row, name)) is None else f"{value:.15g}" for name in columns)

    keys = list(map(settings, curve.rows))
    known = set(keys)
    alternate = sum(1 for _ in groupby(keys)) > len(known)
    if not alternate or not all(map(all, known)) or len(set(zip(keys, curve.places, strict=True))) < len(keys):
        return [run]
    # A row without the settings, such as an evaluation's, belongs to the run of the row before it.
    current = keys[0]
    return _group(run, columns, [current := key if key in known else current for key in map(settings, run.rows)])


def _split_at_restarts(store: RowStore, rows: Sequence[int], loss: str | None) -> list[Sequence[int]]:
    """Finds the runs that were written one after another, with nothing to name them."""
    curve = MainRows(store, rows, loss)
    places, section = curve.places, store.labels.get(SECTION, Labels())
    backwards = [index for index in range(1, len(places)) if places[index] < places[index - 1]]
    if not places:
        sections = list(map(section.id_at, curve.rows))
        backwards = [index for index in range(1, len(sections)) if sections[index] != sections[index - 1]]
    if not backwards or 4 * len(backwards) > len(curve.rows) or (places and has_each_place_once(places)):
        return [rows]
    values, starts = curve.values(curve.rows), [0]
    for index in backwards:
        if places and places[index] > places[starts[-1] + (index - starts[-1]) // 20]:
            continue
        if curve.has_epochs or curve.kind is Kind.REWARD:
            is_new: bool | None = True
        else:
            is_new = _starts_over(
                values[starts[-1] : starts[-1] + 1] + values[max(index - 16, starts[-1] + 1) : index],
                values[index : index + 3],
            )
        if is_new is None:
            is_new = section.id_at(curve.rows[index]) != section.id_at(curve.rows[index - 1])
        if is_new:
            starts.append(index)
    positions = {row: position for position, row in enumerate(rows)} if len(starts) > 1 else {}
    cuts = [0]
    for index in starts[1:]:
        # A run may log other metrics before its first loss.
        cut, step = positions[curve.rows[index]], store.step(curve.rows[index]) or 0
        while (
            rows[cut - 1] != curve.rows[index - 1]
            and (other := store.step(rows[cut - 1])) is not None
            and other <= step
        ):
            cut -= 1
        cuts.append(cut)
    return [rows[start:end] for start, end in pairwise([*cuts, len(rows)])]


def _starts_over(earlier: list[float], later: list[float]) -> bool | None:
    """True if the later losses begin where the earlier ones began, False if where they ended, and None if unclear."""
    if not earlier or not later or not all(map(math.isfinite, (*earlier[:1], *earlier[-16:], *later[:3]))):
        return None
    if later[0] == earlier[0]:
        return True
    latest = earlier[1:][-16:]
    noise = [abs(a - 2 * b + c) for a, b, c in zip(latest, latest[1:], latest[2:], strict=False)]
    end = mean(earlier[-3:])
    if not noise or (fall := earlier[0] - end) <= 2.5 * sum(noise) / len(noise):
        return None
    return later[0] > end + fall / 2 and mean(later[:3]) > end + fall / 4
