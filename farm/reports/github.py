"""A job summary and annotations, for GitHub Actions."""

import html
import os
import re
from pathlib import Path

from farm.model.causes import Cause
from farm.model.result import RunResult, StageResult
from farm.reports.causes import cause_of, describe_cause, hunks, other_causes, with_cause
from farm.reports.summary import against_base, progress, remarks, totals
from farm.util.excerpts import printable

_MAX_ROWS, _MAX_ANNOTATIONS, _MAX_HUNKS = 500, 50, 20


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
        said = [f"{each.check}: {with_cause(stage, each, 600)}" for each in stage.findings[:3]] or [stage.reason]
        said += [f"against the base: {against_base(stage)}"] if result.base and stage.comparison else []
        said += remarks(stage)[:5]
        said += [f"first bad commit: {stage.first_bad}"] if stage.first_bad else []
        verdict = f"**{stage.status}**" if stage.findings else stage.status + " (flaky)" * stage.flaky
        finding = "<br>".join(_as_text(line[:1500]) for line in said if line)
        lines.append(f"| {_as_text(job.name)} | {_as_text(stage.name)} | {verdict} | {progress(stage)} | {finding} |")
    changes = [(job, stage, hunk) for job, stage in rows for hunk in hunks(_shown_causes(result, stage)[:1])]
    for job, stage, hunk in changes[:_MAX_HUNKS]:
        # Inside this element nothing is read as Markdown, and line breaks as entities keep it one block.
        code = html.escape(printable(hunk)).replace("\n", "&#10;")
        lines += ["", f"### {_as_text(job.name)} / {_as_text(stage.name)}", "", f'<pre lang="diff">{code}</pre>']
    return "\n".join(lines) + "\n"


def _shown_causes(result: RunResult, stage: StageResult) -> list[Cause]:
    return stage.causes or (stage.comparison.causes if result.base and stage.comparison else [])


def _place(result: RunResult, cause: Cause | None) -> str:
    """The properties that put an annotation on the cause's line of code, if the checkout has that file."""
    file, _, line = cause.source.rpartition(":") if cause else ("", "", "")
    path = Path(os.path.abspath(Path(result.suite_path or "").parent / file))
    checkout = os.environ.get("GITHUB_WORKSPACE") or Path.cwd()
    if not (line.isdecimal() and path.is_relative_to(checkout) and os.path.isfile(path)):
        return ""
    return f",file={_escaped(path.relative_to(checkout).as_posix(), also=':,')},line={line}"


def annotations(result: RunResult) -> list[str]:
    """Workflow commands that mark each finding as an error, and each warning as a warning."""
    commands: dict[str, list[str]] = {"error": [], "warning": []}
    for job, stage in result.all_stages():
        others = [] if stage.findings else other_causes(stage)[:1]
        for level, findings in (("error", stage.findings), ("warning", stage.warnings_to_show)):
            for finding in findings:
                title = _escaped(f"{job.name} / {stage.name}: {finding.check}", also=":,")
                cause = cause_of(stage, finding)
                text = [with_cause(stage, finding), *map(describe_cause, others), *hunks([cause] if cause else [])]
                place = _place(result, cause)
                commands[level].append(f"::{level} title={title}{place}::" + _escaped("\n".join(text)))
    return commands["error"][:_MAX_ANNOTATIONS] + commands["warning"][:_MAX_ANNOTATIONS]
