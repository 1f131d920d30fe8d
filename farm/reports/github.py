"""A job summary and annotations, for GitHub Actions."""

import html
import os
import re
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

from farm.model.causes import Cause
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import WORST_FIRST
from farm.reports.causes import cause_of, describe_cause, hunks, other_causes, with_cause
from farm.reports.summary import against_base, progress, remarks, totals
from farm.util.excerpts import printable
from farm.util.text import plural

_MAX_ROWS, _MAX_HUNKS = 500, 20
# GitHub shows this many annotations of each level for a step, and drops the whole of a larger summary.
_MAX_ANNOTATIONS, MAX_SUMMARY_BYTES = 10, 1 << 20


def _as_text(text: str) -> str:
    """Writes special characters as entities, so that they are not read as Markdown, HTML or a mention."""
    return re.sub(r"[^\w ,.;=/()%'-]|_", lambda match: f"&#{ord(match[0])};", " ".join(printable(text).split()))


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", printable(text))


def _worst_first(result: RunResult) -> list[tuple[JobResult, StageResult]]:
    def badness(row: tuple[JobResult, StageResult]) -> tuple[int, bool, bool]:
        stage = row[1]
        status = WORST_FIRST.index(stage.status if stage.status in WORST_FIRST else "cancelled")
        return status, all(each.code != "not-finite" for each in stage.findings), not remarks(stage)

    return sorted(result.all_stages(), key=badness)


def job_summary(result: RunResult, room: int = MAX_SUMMARY_BYTES) -> str:
    """Takes at most `room` bytes. Rows are first made shorter, and then the last are left out."""
    head = f"## {_as_text(result.suite[:200])}: {result.status}\n\n{totals(result)}; run `{result.run}`\n\n"
    head += "| Job | Stage | Verdict | Progress | Finding |\n|---|---|---|---|---|\n"
    stages = _worst_first(result)
    ending = "\nFor want of room, this table leaves out {}. report.html has them all.\n"
    if (room := room - _size([head, ending]) - 20) < 0:
        return ""
    changes = [_change(job, each, hunk) for job, each in stages for hunk in hunks(_shown_causes(result, each)[:1])]
    changes = _first_within(changes[:_MAX_HUNKS], room // 4)
    room -= _size(changes)
    rows = [_row(result, *each) for each in stages[:_MAX_ROWS]]
    if _size(rows) > room:
        short = [_row(result, *each, lines=1, width=300) for each in stages[:_MAX_ROWS]]
        worst = _first_within(rows, room // 4)
        rows = _first_within(worst + short[len(worst) :], room)
    left_out = len(stages) - len(rows)
    return "".join([head, *rows, ending.format(plural(left_out, "stage")) * bool(left_out), *changes])


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def _first_within(texts: list[str], room: int) -> list[str]:
    return texts[: sum(end <= room for end in accumulate(_size([text]) for text in texts))]


def _row(result: RunResult, job: JobResult, stage: StageResult, lines: int | None = None, width: int = 1500) -> str:
    said = [f"{each.check}: {with_cause(stage, each, 600)}" for each in stage.findings[:3]] or [stage.reason]
    said += [f"against the base: {against_base(stage)}"] if result.base and stage.comparison else []
    said += remarks(stage)[:5]
    said += [f"first bad commit: {stage.first_bad}"] if stage.first_bad else []
    verdict = f"**{stage.status}**" if stage.findings else stage.status + " (flaky)" * stage.flaky
    finding = "<br>".join([_as_text(line[:width]) for line in said if line][:lines])
    return f"| {_as_text(job.name)} | {_as_text(stage.name)} | {verdict} | {progress(stage)} | {finding} |\n"


def _change(job: JobResult, stage: StageResult, hunk: str) -> str:
    # Inside this element nothing is read as Markdown, and line breaks as entities keep it one block.
    code = html.escape(printable(hunk)).replace("\n", "&#10;")
    return f'\n### {_as_text(job.name)} / {_as_text(stage.name)}\n\n<pre lang="diff">{code}</pre>\n'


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
    """Workflow commands that mark each finding as an error, and each warning as a warning.

    The worst come first, and each stage's first finding comes before any stage's second.
    """
    commands: dict[str, list[tuple[int, str]]] = {"error": [], "warning": []}
    for job, stage in _worst_first(result):
        others = [] if stage.findings else other_causes(stage)[:1]
        for level, findings in (("error", stage.findings), ("warning", stage.warnings_to_show)):
            for number, finding in enumerate(findings):
                title = _escaped(f"{job.name} / {stage.name}: {finding.check}", also=":,")
                cause = cause_of(stage, finding)
                text = [with_cause(stage, finding), *map(describe_cause, others), *hunks([cause] if cause else [])]
                place = _place(result, cause)
                commands[level].append((number, f"::{level} title={title}{place}::" + _escaped("\n".join(text))))
    shown = [each for level in commands.values() for _, each in sorted(level, key=itemgetter(0))[:_MAX_ANNOTATIONS]]
    if left_out := sum(map(len, commands.values())) - len(shown):
        shown.append(f"::notice::GitHub has no room for {left_out} more of the farm's annotations; see the summary")
    return shown
