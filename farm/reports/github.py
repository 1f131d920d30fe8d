"""A job summary and annotations, for GitHub Actions."""

import re

from farm.model.result import RunResult
from farm.reports.summary import describe_cause, progress, remarks, totals
from farm.util.excerpts import printable

_MAX_ROWS, _MAX_ANNOTATIONS = 500, 50


def _as_text(text: str) -> str:
    """Writes special characters as entities, so that they are not read as Markdown, HTML or a mention."""
    return re.sub(r"[^\w ,.;=/()%'-]|_", lambda match: f"&#{ord(match[0])};", " ".join(printable(text).split()))


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", printable(text))


def job_summary(result: RunResult) -> str:
    lines = [f"## {_as_text(result.suite)}: {result.status}", "", f"{totals(result)}; run `{result.run}`", ""]
    lines += ["| Job | Stage | Verdict | Progress | Finding |", "|---|---|---|---|---|"]
    rows = sorted(result.all_stages(), key=lambda row: (row[1].status == "passed", not remarks(row[1])))
    for job, stage in rows[:_MAX_ROWS]:
        said = [f"{each.check}: {each.message}" for each in stage.findings[:3]] or [stage.reason]
        said += remarks(stage)[:5]
        said += [f"first bad commit: {stage.first_bad}"] if stage.first_bad else []
        verdict = f"**{stage.status}**" if stage.findings else stage.status + " (flaky)" * stage.flaky
        finding = "<br>".join(_as_text(line[:1000]) for line in said if line)
        lines.append(f"| {_as_text(job.name)} | {_as_text(stage.name)} | {verdict} | {progress(stage)} | {finding} |")
    return "\n".join(lines) + "\n"


def annotations(result: RunResult) -> list[str]:
    """Workflow commands that mark each finding as an error, and each warning as a warning."""
    commands: dict[str, list[str]] = {"error": [], "warning": []}
    for job, stage in result.all_stages():
        causes = list(map(describe_cause, stage.causes))
        for level, findings in (("error", stage.findings), ("warning", stage.warnings_to_show)):
            for finding in findings:
                title = _escaped(f"{job.name} / {stage.name}: {finding.check}", also=":,")
                text = _escaped("\n".join([finding.message, *causes[:1]]))
                commands[level].append(f"::{level} title={title}::{text}")
    return commands["error"][:_MAX_ANNOTATIONS] + commands["warning"][:_MAX_ANNOTATIONS]
