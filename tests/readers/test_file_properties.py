"""No table or JSON file gives a traceback, or loses a row without a word."""

import csv
import io
import json
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.events import Metrics, Notice
from farm.readers.files import FileReader, read_file
from farm.util.errors import InputError
from tests.readers.samples import json_lines, save, verdicts

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None, suppress_health_check=list(HealthCheck))  # fmt: skip
NAMES = st.sampled_from(["step", "loss", "epoch", "run", "rank", "key", "value", "message", "a - loss", "split", "reward", "log_history", "values", "metrics", "columns", "data", "seed", "x", ""])  # fmt: skip
CELLS = st.sampled_from(["0", "1", "2", "3", "-1", "2.5", "1,234", "1e999", "nan", "", "a", "val", "loss", "loss=1", '"', "#"])  # fmt: skip
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | CELLS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)


@seeded
@given(st.lists(NAMES, min_size=1, max_size=4), st.lists(st.lists(CELLS, min_size=2, max_size=4), max_size=12))
def test_any_table_is_judged_or_refused(names, rows):
    with suppress(InputError):
        assert verdicts("a.csv", "\n".join(";".join(row[: len(names)]) for row in [names, *rows]))


@seeded
@given(st.lists(VALUES, max_size=4), st.sampled_from(["a.json", "a.jsonl", "a"]), st.integers(0, 3))
def test_any_json_is_judged_or_refused(values, name, cut):
    with suppress(InputError):
        assert verdicts(name, json_lines(values)[: -cut or None])


ROWS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.text('x1,;\t"\n #', max_size=4)), min_size=1, max_size=30)  # fmt: skip


@seeded
@given(ROWS, st.sampled_from([",", ";", "\t", "jsonl", "json"]))
def test_every_row_of_a_valid_file_arrives_once(rows, form):
    records = [{"run": run, "step": step, "note": note, "loss": n + 0.5} for n, (run, step, note) in enumerate(rows)]
    if form.startswith("json"):
        name, text = f"a.{form}", json_lines(records) if form == "jsonl" else json.dumps({"log_history": records})
    else:
        writer = csv.DictWriter(out := io.StringIO(), list(records[0]), delimiter=form)
        writer.writeheader(), writer.writerows(records)
        name, text = "a.csv", out.getvalue()
    losses = [each.values["loss"] for each in read_file(save(name, text)) if isinstance(each, Metrics)]
    assert sorted(losses) == [each["loss"] for each in records]
    reader = FileReader(name, data := text.encode())
    events = [each for at in range(0, len(data), 7) for each in reader.feed(data[at : at + 7])] + reader.close()
    assert [each.values["loss"] for each in events if isinstance(each, Metrics)] == sorted(losses)


@seeded
@given(st.integers(0, 4), st.integers(0, 30), st.sampled_from(['"', "#", ",", "x", "{", "[", "\n", " "]), st.booleans())
def test_a_damaged_row_is_read_mentioned_or_refused(row, column, junk, as_json):
    lines = [json.dumps({"step": n, "loss": 9 - n}) if as_json else f"{n},{9 - n}" for n in range(5)]
    lines[row] = lines[row][:column] + junk + lines[row][column:]
    with suppress(InputError):
        events = list(read_file(save("a.jsonl" if as_json else "a.csv", "\n".join(lines if as_json else ["step,loss", *lines]))))  # fmt: skip
        assert sum(isinstance(each, Metrics) for each in events) >= 5 or any(isinstance(each, Notice) for each in events)  # fmt: skip
