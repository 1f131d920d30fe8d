"""A job summary and annotations, for GitHub Actions."""

from __future__ import annotations

import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from farm.model.result import RunResult
from farm.reports.terminal import progress
from farm.util.excerpts import printable

_MAX_ROWS, _MAX_ANNOTATIONS = 500, 50


@contextmanager
def commands_off() -> Iterator[None]:
    """Under Actions, a printed `::command::` is obeyed, and a job's text must not be."""
    token = secrets.token_hex(16) if os.environ.get("GITHUB_ACTIONS") == "true" else None
    if token:
        print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        if token:
            print(f"::{token}::", flush=True)


def _text(text: str) -> str:
    """Entities keep Markdown, HTML and mentions from reading anything into it."""
    return re.sub(r"[^\w ,.;=/()%'-]|_", lambda match: f"&#{ord(match[0])};", " ".join(printable(text).split()))


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda match: f"%{ord(match[0]):02X}", printable(text))


def summary(result: RunResult) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(job.status for job in result.jobs).items())
    lines = [f"## {_text(result.suite)}: {result.status}", "", f"{counts}; run `{result.run}`", ""]
    lines += ["| Job | Stage | Verdict | Progress | Finding |", "|---|---|---|---|---|"]
    rows = sorted(((job, stage) for job in result.jobs for stage in job.stages), key=lambda r: r[1].status == "passed")
    for job, stage in rows[:_MAX_ROWS]:
        said = [f"{each.check}: {each.message[:1000]}" for each in stage.findings[:3]] or [stage.reason]
        said += [f"first bad commit: {stage.first_bad}"] if stage.first_bad else []
        verdict = f"**{stage.status}**" if stage.findings else stage.status + " (flaky)" * stage.flaky
        cells = _text(job.name), _text(stage.name), verdict, progress(stage), "<br>".join(map(_text, said))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def publish(result: RunResult) -> None:
    """Call it outside `commands_off`."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(summary(result))
    findings = [(job, stage, each) for job in result.jobs for stage in job.stages for each in stage.findings]
    for job, stage, finding in findings[:_MAX_ANNOTATIONS]:
        title = _escaped(f"{job.name} / {stage.name}: {finding.check}", also=":,")
        print(f"::error title={title}::{_escaped(finding.message)}", flush=True)
