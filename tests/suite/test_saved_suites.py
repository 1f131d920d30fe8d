"""Suites as editors, chats and web pages leave them, and suites that are too large."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.suite.loader import load_plan
from farm.util.errors import InputError

SUITE = """\
# The nightly run.
name: nightly
jobs:
  - name: small
    matrix:
      rate: [0.1, 0.2]
    env: {NOTE: "first try"}
    stages:
      - kind: train
        steps: 50
        run: |
          python train.py --rate ${{ matrix.rate }} --note "a b"
          echo done
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return load_plan(tmp_path / "s.yaml")

    return load


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r", "utf-8"),
        ("\n", "\r\n", "utf-16-le"),
        ("\n", "\r\n", "utf-32"),
        ("The nightly", "Zo\xeb\u2019s\xa0nightly", "cp1252"),
        ("name: nightly", "name: \xa0nightly\u200b", "utf-8"),
        ("0.1, ", "0.1,\xa0", "utf-8"),
    ],
)
def test_it_gives_the_clean_plan(load, old, new, encoding):
    assert load(SUITE.replace(old, new), encoding) == load(SUITE)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("name: nightly", "name:\xa0nightly", r"line 2, column 6 has a no-break space \(U\+00A0\); type a plain space"),
        (" ", "\xa0", "no-break space"),
        ("        steps", "\xa0" * 8 + "steps", "line 10, column 1 has a no-break space"),
        ("        steps", "        \u200bsteps", "line 10, column 9 has a zero width space .*delete it"),
        ("- kind", "-\u202fkind", "line 9, column 8 has a narrow no-break space"),
        ("- kind", "\u2013 kind", "line 9, column 7 has an en dash .*type a plain `-`"),
        ("jobs:", "\ufeffjobs:", "line 3, column 1 has a byte order mark"),
        ("steps: ", "steps\uff1a", "line 10, column 14 has a fullwidth colon"),
        ("train\n", "\u201ctrain\u201d\n", "line 9, column 15 has a curly quote"),
        ("steps: 50", "steps: 5\u202f000", "line 10, column 17 has a narrow no-break space"),
        ("echo done\n", "echo done\n\x1a", r"s.yaml:14: it has the control character U\+001A"),
        ("steps: 50\n", "steps: 50\n        \xa0\n", "line 11, column 9 has a no-break space"),
        ("steps: 50", "steps:\t50", "s.yaml:10: .*tabs"),
        ("# The nightly run.", "```yaml", "s.yaml:1: .*Markdown fence"),
        ("        steps", "\tsteps", "s.yaml:10: .*tabs"),
    ],
)
def test_an_error_names_the_character_that_caused_it(load, old, new, expected):
    with pytest.raises(InputError, match=expected):
        load(SUITE.replace(old, new))


def test_a_value_in_a_windows_code_page_is_refused(load):
    with pytest.raises(InputError, match=r"s.yaml:7: .*NOTE: not UTF-8 text.*save the file as UTF-8"):
        load(SUITE.replace("first", "premi\xe8re"), "cp1252")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("python train", "python\xa0train", "run: it has a no-break space"),
        ("--rate", "\u2014rate", "run: it has an em dash"),
        ('"a b"', "\u201ca b\u201d", "run: it has a curly quote"),
        ('"first try"', "\u2018first try\u2019", "s.yaml:7: jobs[0].env.NOTE: it has a curly quote"),
        ("[0.1", "[\u22120.1", "rate[0]: it has a minus sign"),
        ('"a b"', '"\u201ca\xa0b\u201d \u2013x"', None),
        ('"first try"', '"\u201cfirst\xa0try\u201d"', None),
        ('"first try"', "\U0001f469\u200d\U0001f3a8", None),
        ("name: small", "name: small\xa0model", "name: it has a no-break space"),
        ("echo done", "echo it\u2019s done \u2014 bye  # \u201cfor now\u201d", None),
    ],
)
def test_a_valid_value_is_kept_with_a_warning_unless_it_is_plainly_meant(load, old, new, expected):
    plan = load(SUITE.replace(old, new))
    assert replace(plan, warnings=()) != load(SUITE)
    assert [expected in warning for warning in plan.warnings] == [True] * bool(expected)


def suite(width, stages, **keys):
    matrix = {"a": list(range(width)), "b": list(range(width))} | keys.pop("matrix", {})
    written = [{"name": f"s{index}", "kind": "command", "run": "x"} for index in range(stages)]
    return json.dumps({"jobs": [{"name": "job", "matrix": matrix, "stages": written, **keys}]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (suite(64, 250), "limit of 50,000 stages"),
        (suite(64, 10, env={f"V{index}": "x" for index in range(100)}), "limit of 3,000,000 values"),
        (suite(64, 1, matrix={"c": ["x" * 200_000]}), "limit of 3,000,000 values"),
        (suite(1, 1, matrix={"c": ["x" * 50_000]}, env={"V": "${{matrix.c}}" * 5000}), "limit of 3,000,000 values"),
        (suite(64, 1, matrix={"exclude": [{"a": 1}] * 400}), "limit of 3,000,000 values"),
        (f"x-m: &m {{a: {list(range(64))}, b: {list(range(64))}}}\njobs: [{'{matrix: *m},' * 3}]", "limit of 10,000 jobs"),
        ("jobs: [" + "1," * 300_000, "limit of 200,000 values"),
        ("x-a: &a " + "x" * 100_000 + "\njobs: [" + "*a," * 300 + "]", "more than 200,000 values"),
        ("jobs: " + "[ " * 5000, "nested deeper"),
        ("jobs: " + "{a: " * 5000, "nested deeper"),
        ("- " * 5000, "nested deeper"),
    ],
    ids=range(11),
)  # fmt: skip
def test_a_suite_past_a_limit_is_refused(load, text, expected):
    with pytest.raises(InputError, match=expected):
        load(text)


def test_a_stage_finds_the_nearest_checkpoint_and_trainer_through_a_long_chain(load):
    stages = [{"name": name, "kind": "train", "run": "x", "checkpoint": name, "needs": []} for name in "ab"]
    stages += [{"name": f"s{index}", "kind": "command", "run": "x"} for index in range(300)]
    stages += [{"kind": "resume", "run": "x"}, {"kind": "convert", "run": "x", "needs": ["a", "s299"]}]
    *_, resume, convert = load(json.dumps({"jobs": [{"name": "job", "stages": stages}]})).jobs[0].stages
    assert (resume.resumes, convert.info.source_checkpoint) == ("b", "a")


PIECES = [*"[]{}:,-#&*!|>'\"\t\n\r\xa0\u201c\ufeff\x1b%?", "${{", "}}", "<<: ", "&a ", "*a", "- ", ": ", '"\\ud800"', '"\\U99999999"', "%YAML 9.9\n---\n", "---\n", "include: ", "null", "x-a"]  # fmt: skip
EDITS = st.tuples(st.integers(0, len(SUITE)), st.integers(0, 12), st.sampled_from(PIECES))


@settings(derandomize=True, deadline=None, max_examples=120, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_no_edit_of_a_suite_gives_a_traceback(load, edits):
    text = SUITE
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    with suppress(InputError):
        assert all(job.stages for job in load(text).jobs)
