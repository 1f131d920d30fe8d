"""The summary at the end of a run."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from farm.model.result import RunResult, StageResult
from farm.util.excerpts import printable
from farm.util.text import show_names

if TYPE_CHECKING:
    from pathlib import Path

    from rich.console import Console

STYLES = {
    "passed": "green",
    "regressed": "bold red",
    "crashed": "bold red",
    "error": "bold magenta",
    "skipped": "dim",
    "cancelled": "yellow",
    "running": "cyan",
    "pending": "dim",
}
_KIND_NAMES = {"loss": "loss", "eval_loss": "evaluation loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_DETAIL_LINES = 60


def plain_console() -> Console:
    """One that reads no markup or emoji codes into users' text."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress(stage: StageResult) -> str:
    if stage.last_step is None:
        return ""
    return f"step {stage.last_step}" + (f"/{stage.steps}" if stage.steps else "")


def sparkline(values: list[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * (value / 2 - low / 2) / (high / 2 - low / 2 or 1))] for value in values)


def headline(job: str, stage: StageResult) -> str:
    facts = [progress(stage), stage.reason]
    if stage.stopped_early:
        facts.append("stopped early" + (f", {stage.steps_saved} steps saved" if stage.steps_saved else ""))
    if stage.bounded:
        facts.append("ended by exit_after")
    if stage.flaky:
        facts.append("flaky: it passed only on a retry")
    said = ", ".join(filter(None, facts))
    return printable(f"{stage.status:<9} {job} / {stage.name}" + (f"  ({said})" if said else ""))


def _stage_lines(stage: StageResult) -> list[tuple[str, str]]:
    lines = []
    if len(stage.attempt_log) > 1:
        for number, attempt in enumerate(stage.attempt_log, 1):
            lines.append((f"attempt {number}: {attempt.status} {attempt.message}".rstrip(), ""))
    shown: list[str] = []
    for finding in stage.findings:
        lines.append((f"{finding.check}: {finding.message}", "bold"))
        lines += [(f"  {line}", "") for line in finding.detail.splitlines()[:_DETAIL_LINES]]
        if finding.log != shown:
            lines += [(f"  | {line}", "dim") for line in finding.log]
            shown = finding.log
    if stage.changes:
        lines.append((f"changed since the last good run, {stage.last_good_run}: {show_names(stage.changes, 12)}", ""))
    if stage.first_bad:
        lines.append((f"first bad commit: {stage.first_bad}", "bold"))
    if stage.series:
        taken = ", ".join(f"{name} as the {_KIND_NAMES[kind]}" for kind, name in stage.series.items())
        lines.append((f"took {taken}", "dim"))
    by_status: dict[str, list[str]] = {}
    for check in stage.checks:
        by_status.setdefault(check.status, []).append(check.name)
    if by_status:
        lines.append(("; ".join(f"{status}: {', '.join(names)}" for status, names in by_status.items()), "dim"))
    lines += [(f"{check.name}: {check.note}", "dim") for check in stage.checks if check.note]
    lines += [(f"note: {notice}", "yellow") for notice in stage.notices]
    return lines + [(f"{name}: {link}", "dim") for name, link in stage.links.items()]


def print_summary(result: RunResult, folder: Path | None = None) -> None:
    lines = _summary(result, folder)
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        console = plain_console()
        for line, style in lines:
            console.print(line, style=style)
    else:
        # A closed pipe must not change the exit status.
        with suppress(BrokenPipeError):
            print(*(line for line, _ in lines), sep="\n", flush=True)


def _summary(result: RunResult, folder: Path | None) -> Iterator[tuple[str, str]]:
    # Failures come last, where the eye lands.
    for job in sorted(result.jobs, key=lambda job: job.status != "passed"):
        for stage in job.stages:
            yield headline(job.name, stage), STYLES[stage.status]
            for line, style in _stage_lines(stage):
                yield "    " + printable(line).replace("\n", "\n    "), style
    for notice in result.notices:
        yield printable(f"note: {notice}"), "yellow"
    counts = Counter(job.status for job in result.jobs)
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    stages = [stage for job in result.jobs for stage in job.stages]
    if saved := sum(stage.steps_saved for stage in stages):
        total += f"; {saved} steps saved"
    if gpu_seconds := round(sum(stage.gpu_seconds_saved for stage in stages)):
        total += f", about {gpu_seconds} GPU-seconds"
    yield f"{result.status}: {total}", STYLES[result.status]
    if folder is not None:
        yield printable(f"run {result.run} is in {folder}"), ""
