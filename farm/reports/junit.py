"""junit.xml: a test suite for each job, and a test case for each stage."""

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from farm.model.paths import RunFolder, write_atomically
from farm.model.result import RunResult, StageResult
from farm.reports.causes import hunks, with_cause
from farm.reports.summary import against_base, remarks
from farm.util.excerpts import printable


def write_junit(folder: RunFolder, result: RunResult) -> None:
    document = JUnitXml(printable(result.suite))
    for job in result.jobs:
        suite = TestSuite(printable(job.name))
        suite.add_testcases([_case(f"{result.suite}.{job.name}", stage, result.base) for stage in job.stages])
        document.append(suite)
    document.update_statistics()
    write_atomically(folder.junit, b'<?xml version="1.0" encoding="utf-8"?>\n' + document.tostring().split(b"?>\n")[-1])


def _case(owner: str, stage: StageResult, base: str | None) -> TestCase:
    case = TestCase(printable(stage.name), printable(owner), round(stage.seconds, 3))
    if stage.status != "passed":
        kind = Failure if stage.failed else Skipped if stage.status == "skipped" else Error
        outcome = kind(
            printable(with_cause(stage, stage.findings[0]) if stage.findings else stage.reason), stage.status
        )
        parts = [(f"{each.check}: {with_cause(stage, each)}", each.detail, *each.log) for each in stage.findings]
        parts.insert(1, tuple(hunks(stage.causes)))
        outcome.text = printable("\n".join(line for part in parts for line in part if line))
        case.result = [outcome]
    compared = [f"against the base: {against_base(stage)}"] if base and stage.comparison else []
    if notes := compared + remarks(stage) + ["flaky: it passed only on a retry"] * stage.flaky:
        case.system_out = printable("\n".join(notes))
    return case
