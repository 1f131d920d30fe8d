import shutil

import pytest
from junitparser import JUnitXml

from farm.model.causes import Cause, Comparison, ModuleRow
from farm.model.paths import RunFolder
from farm.model.result import ComparisonSummary, JobResult, RunResult, StageResult
from farm.model.verdict import Finding
from farm.reports import github, webhook
from farm.reports.html import write_report
from farm.reports.junit import write_junit
from farm.reports.modules import lay_out
from farm.reports.status_history import StatusHistory
from farm.reports.summary import summary

SYMPTOM = "loss is above its band"
HUNK = "--- a/model.py\n+++ b/model.py\n@@ -41,1 +41,1 @@\n-scale = 8\n+scale = 1  # </pre><img src=x>"
CHANGE = "Its source, model.py line 41, changed in 3fa9c2d."
CAUSE = Cause(part="forward", where="attention", message="attention gives another output", source="model.py:41", hunk=HUNK, change=CHANGE)  # fmt: skip


def failed(*causes, **fields):
    stage = StageResult(name="train", status="regressed", findings=[Finding(check="baseline", message=SYMPTOM)])
    stage.causes = list(causes)
    return RunResult(status="regressed", jobs=[JobResult(name="j", status="regressed", stages=[stage])], **fields)


def reports(result, path):
    folder = RunFolder(path)
    write_report(folder, result, StatusHistory())
    write_junit(folder, result)
    case = next(iter(next(iter(JUnitXml.fromfile(str(folder.junit))))))
    return {
        "terminal": "\n".join(line for line, _ in summary(result)),
        "html": folder.report.read_text(),
        "junit": "\n".join([*(each.message for each in case.result), case.system_out or ""]),
        "summary": github.job_summary(result),
        "annotation": "\n".join(github.annotations(result)),
        "webhook": webhook.message(result, StatusHistory()) or "",
    }


def failure_lines(texts):
    return [next(line for line in text.splitlines() if SYMPTOM in line).split("<br>")[0] for text in texts.values()]


def test_the_first_cause_is_on_the_failures_own_line_and_nowhere_else(tmp_path):
    texts = reports(failed(CAUSE, Cause(part="optimizer", message="eps is larger")), tmp_path)
    assert all(f"{CAUSE.message}. {CHANGE}" in line and "eps is" not in line for line in failure_lines(texts))
    assert all(text.count(CAUSE.message) == 1 for text in texts.values())
    assert [name for name, text in texts.items() if "+scale = 1" in text] == [
        "terminal",
        "html",
        "summary",
        "annotation",
    ]
    assert "+scale = 1" in (tmp_path / "junit.xml").read_text() and "<img" not in texts["html"] + texts["summary"]


def test_a_cause_in_the_findings_own_words_adds_only_its_source(tmp_path):
    texts = reports(failed(Cause(part="loss", message=SYMPTOM, source="train.py:31")), tmp_path)
    assert all(text.count(SYMPTOM) == 1 for text in texts.values())
    assert f"baseline: {SYMPTOM} (train.py:31)\n" in texts["terminal"]


def test_an_unknown_cause_stays_off_the_failures_line(tmp_path):
    texts = reports(failed(Cause(part="unknown", message="nothing differs")), tmp_path)
    assert (
        not any("nothing differs" in line for line in failure_lines(texts)) and "nothing differs" in texts["terminal"]
    )


def test_a_long_finding_does_not_push_the_cause_out_of_the_webhook():
    result = failed(CAUSE)
    result.jobs[0].stages[0].findings[0].message = "long " * 1000
    assert CAUSE.message in (text := webhook.message(result, StatusHistory())) and len(text) < 1000


def test_an_annotation_is_on_the_causes_line_if_the_checkout_has_the_file(write, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    result = failed(CAUSE, suite_path="ci/suite.yaml")
    assert "file=" not in github.annotations(result)[0]
    write("ci/model.py", "")
    assert ",file=ci/model.py,line=41::" in github.annotations(result)[0]


def test_a_comparison_of_revisions_gives_its_answer_for_a_stage_that_passed(tmp_path):
    found = ComparisonSummary(outcome="different", summary="first differs at attention", causes=[CAUSE])
    stage = StageResult(name="train", status="passed", comparison=found)
    result = RunResult(status="passed", base="3fa9c2d", jobs=[JobResult(name="j", status="passed", stages=[stage])])
    texts = reports(result, tmp_path)
    assert all(
        f"first differs at attention. {CHANGE}" in texts[name] for name in ("terminal", "html", "junit", "summary")
    )
    assert all("+scale = 1" in texts[name] for name in ("terminal", "html", "summary"))


def thousand_modules():
    states = ["identical"] * 500 + ["noise"] * 111 + ["parts"] + ["follows"] * 388
    distances = {"identical": None, "noise": 2e-7, "parts": 0.3, "follows": 0.05}
    return [
        ModuleRow(name=f"model.layers.{n // 9}.self_attn.projection_{n}", type="Linear", depth=n % 4, state=state, distance=distances[state], source="model.py:41")
        for n, state in enumerate(states)
    ]  # fmt: skip


def test_the_layout_keeps_every_module_in_order_and_one_among_many_on_the_strip():
    drawn = lay_out(rows := thousand_modules())
    assert [row for group in drawn.groups for row in group.rows] == rows and drawn.mark is rows[611]
    assert [each.state for each in drawn.strip] == ["identical", "noise", "parts", "follows"]
    assert lay_out(rows[:611]).mark is rows[500] and lay_out(rows[:500]).mark is None
    assert sum(len(group.rows) for group in lay_out(rows, with_folded_rows=False).groups) == 10


def test_a_thousand_modules_fit_a_phone_in_chromium(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium")
    (stage := RunFolder(tmp_path).stage("j", "train")).path.mkdir(parents=True)
    stage.write_comparison(Comparison(outcome="different", against=["earlier"], modules=thousand_modules()))
    assert len(reports(failed(CAUSE), tmp_path)["html"]) < 300_000
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(color_scheme="dark", viewport={"width": 375, "height": 700}, offline=True)
        page.goto((tmp_path / "report.html").as_uri())
        assert "projection_611" in page.locator(".module.mark").inner_text()
        assert page.locator(".module:visible").count() == 10 and page.locator("img").count() == 0
        strip, mark = (page.locator(part).bounding_box() for part in (".strip", ".strip b"))
        assert (mark["x"] - strip["x"]) / strip["width"] == pytest.approx(0.61, abs=0.01)
        page.locator(".modules summary").first.click()
        assert page.locator("article").evaluate("e => e.scrollWidth <= e.clientWidth && e.scrollHeight < 2000")
