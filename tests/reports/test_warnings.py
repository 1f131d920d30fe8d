import json

from junitparser import JUnitXml
from typer.testing import CliRunner

from farm.cli.app import app
from farm.model.paths import RunFolder
from farm.model.verdict import Cause
from farm.reports import github, webhook
from farm.reports.html import write_report
from farm.reports.junit import write_junit
from farm.reports.status_history import StatusHistory
from farm.reports.summary import summary
from tests.helpers.commands import result_in

CHECK = """
    from farm.checks import Check

    class Doubt(Check):
        def follow(self, series):
            def add(step, value):
                self.judged += 1
                if step == 3:
                    self.warn("this <b>looks</b> odd", code="odd", step=step, series="loss", observed=float("nan"))
            return add if series.name == "loss" else None
"""
SUITE = """
    jobs:
      - {name: doubted, stages: [{kind: train, run: python fake.py, checks: {"mine.py:Doubt": true}}]}
      - {name: crashes, stages: [{kind: command, run: "python -c 'int(\\"x\\")'"}]}
"""


def test_a_warning_changes_no_status_and_every_report_shows_it_with_the_causes(run_suite, write):
    write("mine.py", CHECK)
    ran = run_suite(SUITE)
    assert ran.statuses == {"doubted": "passed", "crashes": "crashed"}
    stored, crashed = (job["stages"][0] for job in result_in(ran.folder)["jobs"])
    assert (stored["findings"], [cause["part"] for cause in stored["causes"]]) == ([], ["unknown"])
    assert [(each["check"], each["code"], each["step"]) for each in stored["warnings"]] == [("Doubt", "odd", 3)]
    assert (crashed["findings"][0]["code"], crashed["findings"][0]["observed"]) == ("exception", "ValueError")

    ran["doubted"].causes = [Cause(part="optimizer", where="group 0", step=1, message="decay is larger")]
    folder = RunFolder(ran.folder)
    write_report(folder, ran.result, StatusHistory())
    write_junit(folder, ran.result)
    reports = {
        "terminal": "\n".join(line for line, _ in summary(ran.result)),
        "html": folder.report.read_text(),
        "junit": next(iter(next(iter(JUnitXml.fromfile(str(folder.junit)))))).system_out,
        "summary": github.job_summary(ran.result),
        "annotation": next(each for each in github.annotations(ran.result) if each.startswith("::warning ")),
        "webhook": webhook.message(ran.result, StatusHistory()),
    }
    assert [name for name, text in reports.items() if "looks" in text and "decay is larger" in text] == list(reports)
    assert "<b>looks" not in reports["html"] + reports["summary"] + reports["webhook"]


def test_under_strict_a_warning_fails_the_stage_and_is_shown_once(run_suite, write):
    write("mine.py", CHECK)
    ran = run_suite(SUITE, strict=True)
    assert ran["doubted"].status == "regressed" and ran["doubted"].findings[0].code == "odd"
    assert sum("looks" in line for line, _ in summary(ran.result)) == 1
    words = [
        "check",
        str(ran.folder / ran["doubted"].folder / "log.txt"),
        "--checks",
        "{'mine.py:Doubt': true}",
        "--json",
    ]
    lenient, strict = (CliRunner().invoke(app, words + flags) for flags in ([], ["--strict"]))
    assert (lenient.exit_code, strict.exit_code) == (0, 1)
    assert json.loads(lenient.stdout)["jobs"][0]["stages"][0]["warnings"][0]["code"] == "odd"
