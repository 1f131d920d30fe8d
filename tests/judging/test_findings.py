import ast
import json
import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

from farm.checks.registry import builtin_checks
from farm.events.probe import HookFailed
from farm.judging.judge import Judge
from farm.model.context import Baseline, Context, Ending
from farm.model.verdict import Finding
from tests.helpers.judging import falling, findings, judge, report, steps

ROOT = Path(__file__).parents[2]
MINE = """
from farm.checks import Check
from farm.checks.finite import Finite

class Warns(Check):
    def follow(self, series):
        def add(step, value):
            self.judged += 1
            self.warn("high", code="high", step=step, series=series.name, observed=value)
        return add

class Child(Warns):
    pass

class Stricter(Finite):
    pass

class Released(Check):
    needs, signature, warn = 5, "mine", 0.5

    def fail(self, message, *, step=None, series=None):
        super().fail(message, step=step, series=series)
"""


def own(*names, **context):
    return Judge(Context(checks={f"m.py:{name}": True for name in names}, custom_checks={"m.py": MINE}, **context))


def codes_in(path):
    """The codes that a file gives. Fails on a call that gives none."""
    codes = set()
    for call in ast.walk(ast.parse(path.read_text())):
        if not isinstance(call, ast.Call):
            continue
        given = [each.value for each in call.keywords if each.arg == "code"]
        name = ast.unparse(call.func)
        is_helper = name == "self._fail" and "def _fail(" in path.read_text()
        if re.search(r"(\b_?fail|\bwarn|^Finding)$", name) and not is_helper:
            assert given, f"{path.name}:{call.lineno} gives no code"
        for code in given:
            options = [code.body, code.orelse] if isinstance(code, ast.IfExp) else [code]
            codes |= {each.value for each in options if isinstance(each, ast.Constant)}
    return codes


@pytest.mark.parametrize("name", [*builtin_checks(), "Any check"])
def test_every_finding_has_a_code_that_the_docs_list(name):
    check = builtin_checks().get(name)
    codes = codes_in(ROOT / (f"checks/{check.__module__.rpartition('.')[2]}.py" if check else "farm/judging/judge.py"))
    if name == "baseline":
        codes |= codes_in(ROOT / "farm/series/coverage.py")
    if name == "resume":
        codes |= codes_in(ROOT / "checks/resume_restarts.py") | codes_in(ROOT / "checks/resume_values.py")
    if name in ("baseline", "speed", "memory"):
        codes |= codes_in(ROOT / "checks/drift.py")
    # A check with many rules keeps their codes in a table, and lists them for `allow`.
    codes |= set(getattr(check and check.settings_model, "codes", ()))
    section = (ROOT / "docs/checks.md").read_text().partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert codes and all(re.fullmatch(r"[a-z]+(-[a-z]+)*", code) for code in codes)
    assert codes == set(re.findall(r"^\| `([a-z-]+)` \|", section.partition("| Code |")[2], re.MULTILINE))


@pytest.mark.parametrize(
    ("given", "plain"),
    [(nan, "NaN"), (np.float32(-inf), "-inf"), (np.int64(3), 3), (True, 1), (np.array([1.5, nan]), [1.5, "NaN"]), ({"b", "a"}, ["a", "b"]), ({"a": 1}, "{'a': 1}"), ((None, [1]), [None, "[1]"]), ("\udcff", "?"), (list(range(99)), [*range(20), "and 79 more"])],
)  # fmt: skip
def test_whatever_a_check_passes_becomes_strict_json(given, plain):
    judging = own("Warns")
    judging.checks[-1].fail("odd", step=np.int64(7), observed=given, expected=given)
    finding, adapter = judging.findings[0], TypeAdapter(Finding)
    stored = json.loads(adapter.dump_json(finding), parse_constant=pytest.fail)
    assert (stored["code"], stored["step"], stored["observed"], stored["expected"]) == ("failed", 7, plain, plain)
    assert adapter.validate_python(stored) == finding


def test_a_warning_is_given_once_for_each_series_and_changes_no_status():
    judging = own("Warns")
    judging.feed(steps(loss=falling(), other=falling()))
    verdict = judging.finish(Ending())
    assert [(each.code, each.series, each.step) for each in verdict.warnings] == [("high", "loss", 1), ("high", "other", 1)]  # fmt: skip
    assert (verdict.status, report(verdict, "Warns").status, report(verdict, "Warns").judged) == ("passed", "passed", 80)  # fmt: skip


def test_warnings_are_bounded():
    judging = own("Warns")
    judging.feed(steps(**{f"x{n}": [1] for n in range(100)}))
    assert len(judging.warnings) == 20


def test_under_strict_a_warning_stops_the_stage():
    judging = own("Warns", strict=True)
    judging.feed(steps(loss=falling())[:1])
    assert judging.findings
    verdict = judging.finish(Ending("stopped"))
    assert (verdict.status, report(verdict, "Warns").status) == ("regressed", "failed")
    assert verdict.findings == verdict.warnings


def test_a_subclass_has_its_own_name():
    assert [each.name for each in own("Warns", "Child", "Stricter").checks[-3:]] == ["Warns", "Child", "Stricter"]


def test_a_check_may_use_the_newer_names_for_itself():
    judging = own("Released")
    judging.feed([*steps(loss=falling()), HookFailed(hook="optimizer", signals=["steps"], error="x")])
    (finding,) = judging.finish(Ending()).findings
    assert (finding.check, finding.code) == ("Released", "nothing-judged")


def test_an_assertions_signature_is_its_expression_and_whether_it_had_a_value():
    def signature(text, **series):
        return builtin_checks()["assert"].signature(findings(judge(steps(**series), {"assert": text}), "assert")[0])

    assert signature("x < 1", x=[2]) == signature("x < 1", x=[5, 3])
    assert len({signature("x < 1", x=[2]), signature("x < 0", x=[2]), signature("x < 1", y=[2])}) == 3


def test_a_failed_hook_is_one_notice_and_a_note_on_each_check_that_used_it():
    failures = [HookFailed(hook="norms", signals=["grad_norm"], error="KeyError: 0", rank=rank) for rank in (0, 1)]
    verdict = judge([*steps(loss=falling(), grad_norm=falling(), source="probe"), *failures], {"baseline": False})
    (notice,) = verdict.notices
    assert "norms hook" in notice and "KeyError: 0" in notice and notice.endswith(": finite, grad_norm")
    assert [each.name for each in verdict.checks if "norms hook" in each.note] == ["finite", "grad_norm"]


def test_no_baseline_says_why_only_while_that_check_is_learning():
    run = steps(loss=falling())
    assert judge(run).no_baseline == "0 of 3 runs so far"
    assert not judge(run, {"baseline": False}).no_baseline
    assert not judge(run, baseline=Baseline.of([judge(run).trace] * 3)).no_baseline


def test_a_stage_with_no_loss_fails_with_progress_off():
    assert [(each.check, each.code) for each in judge(steps(x=[1]), {"progress": False}).findings] == [("progress", "no-loss")]  # fmt: skip


@pytest.mark.parametrize(
    ("events", "checks", "reason"),
    [
        (steps(loss=[1]), {}, "'loss' (source: log) as the loss, because the script gave no other"),
        (steps(aux_loss=[1], loss=[1]), {}, "ranks above 'aux_loss'"),
        (steps(loss=[1], cost=[1]), {"loss_drop": {"metric": "cost"}}, "'cost' (source: log) as the loss, because `series` names it"),
        (steps(loss=[1], source="probe"), {}, "because the script gave none"),
    ],
)  # fmt: skip
def test_why_a_series_was_taken(events, checks, reason):
    (sentence,) = judge(events, checks).series_reasons
    assert reason in sentence
