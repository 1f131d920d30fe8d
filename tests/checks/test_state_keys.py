import pytest

from farm.events import Load
from tests.helpers.judging import judge, said


def problems(*loads, **settings):
    return said(judge(loads, {"state_keys": settings}, kind="infer"), "state_keys")


@pytest.mark.parametrize("field", ["missing", "unexpected", "mismatched"])
def test_by_default_no_key_may_differ(field):
    assert f"1 {field} key: head.bias" in problems(Load(), Load(**{field: ["head.bias"]}))


def test_patterns_allow_keys_and_must_match():
    assert not problems(Load(), Load(missing=["head.bias"], unexpected=["old"]), missing=["head.*"], unexpected="old")
    assert "no load had a missing key like 'head.*'" in problems(Load(), missing=["head.*"])
    assert "mismatched" in problems(Load(missing=["head.a"], mismatched=["head.b"]), missing=["head.*"])


def test_a_prefix_is_named():
    assert "file's keys begin with 'module.'" in problems(Load(missing=["a.w"], unexpected=["module.a.w"]))


def test_tied_weights_and_later_shards_are_not_missing():
    assert not problems(Load(tied=["head"], source="probe"), Load(missing=["head"]))
    assert not problems(Load(missing=["b"], source="probe"), Load(continues=True, source="probe"))
    assert "missing key: b" in problems(Load(missing=["b"], source="probe"), Load(source="probe"))


def test_a_load_that_only_warned_and_no_load_at_all():
    assert "nothing was loaded" in problems(Load(failure="there is no latest"))
    assert "never gave the result of a state-dict load" in problems()
