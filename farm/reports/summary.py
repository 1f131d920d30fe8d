"""A result as lines of text. The terminal prints them, and the other reports borrow parts."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from farm.model.result import RunResult, StageResult
from farm.reports.causes import describe_cause, hunk_lines, hunks, other_causes, with_cause
from farm.util.excerpts import printable
from farm.util.text import plural, show_names

Line = tuple[str, str]
"""A line's text, and its tone: a status, `finding`, `note`, `detail` or nothing."""
_KIND_NAMES = {"eval_loss": "evaluation loss", "grad_norm": "gradient norm", "lr": "learning rate"}
_CHECK_ORDER = ("failed", "passed", "learning", "not run")
_DETAIL_LINES = 60
_HUNKS = 3
_TONES = {"identical": "passed", "noise": "passed"}


def progress(stage: StageResult) -> str:
    if stage.last_step is None:
        return ""
    return f"step {stage.last_step}" + (f"/{stage.steps}" if stage.steps else "")


def sparkline(values: list[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    # Halving keeps the difference of two huge values finite.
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


def remarks(stage: StageResult) -> list[str]:
    """A stage's warnings, waived findings and those causes that are on no other line, one line each."""
    lines = [f"warning ({each.check}): {with_cause(stage, each)}" for each in stage.warnings_to_show]
    lines += [f"waived ({each.check}, accepted in run {each.accepted_in}): {each.message}" for each in stage.waived]
    return lines + list(map(describe_cause, other_causes(stage)))


def against_base(stage: StageResult) -> str:
    """What `farm compare` says of a stage, or nothing if it has neither a record nor a curve."""
    if (found := stage.comparison) is None:
        return ""
    changes = [cause.change for cause in found.causes[:1] if cause.change]
    return ". ".join([found.summary, *changes])


def totals(result: RunResult) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(job.status for job in result.jobs).items())
    warnings = sum(len(stage.warnings_to_show) for _, stage in result.all_stages())
    waived = sum(len(stage.waived) for _, stage in result.all_stages())
    extras = [plural(count, noun) for count, noun in ((warnings, "warning"), (waived, "waived finding")) if count]
    return "; ".join([counts, *extras])


def _stage_lines(stage: StageResult, with_checks: bool) -> Iterator[Line]:
    if len(stage.attempt_log) > 1:
        for number, attempt in enumerate(stage.attempt_log, 1):
            yield f"attempt {number}: {attempt.status} {attempt.message}".rstrip(), ""
    shown: list[str] = []
    for finding in stage.findings:
        yield f"{finding.check}: {with_cause(stage, finding)}", "finding"
        if finding is stage.findings[0]:
            yield from hunk_lines(stage.causes[0].hunk if stage.causes else "")
        yield from ((f"  {line}", "") for line in finding.detail.splitlines()[:_DETAIL_LINES])
        if finding.log != shown:
            yield from ((f"  | {line}", "detail") for line in finding.log)
            shown = finding.log
    yield from ((line, "note") for line in remarks(stage))
    for hunk in hunks(stage.causes[:_HUNKS])[bool(stage.findings and stage.causes and stage.causes[0].hunk) :]:
        yield from hunk_lines(hunk)
    if stage.changes:
        yield f"changed since the last good run, {stage.last_good_run}: {show_names(stage.changes, 12)}", ""
    if stage.failed and stage.comparison and stage.comparison.updates:
        yield "`farm explain` prints all that differs", "detail"
    if stage.first_bad:
        yield f"first bad commit: {stage.first_bad}", "finding"
    if stage.series:
        yield (
            "took " + ", ".join(f"{name} as the {_KIND_NAMES.get(kind, kind)}" for kind, name in stage.series.items()),
            "detail",
        )
    if with_checks:
        yield from _check_lines(stage)
    yield from ((f"note: {notice}", "note") for notice in stage.notices)
    yield from ((f"{name}: {link}", "detail") for name, link in stage.links.items())


def _check_lines(stage: StageResult) -> Iterator[Line]:
    by_status: dict[str, list[str]] = {}
    for check in sorted(stage.checks, key=lambda check: _CHECK_ORDER.index(check.status)):
        by_status.setdefault(check.status, []).append(check.name)
    if by_status:
        yield "; ".join(f"{status}: {', '.join(names)}" for status, names in by_status.items()), "detail"
    yield from ((f"{check.name}: {check.note}", "detail") for check in stage.checks if check.note)


def _base_lines(result: RunResult, base: str) -> Iterator[Line]:
    compared = [(job, stage, stage.comparison) for job, stage in result.all_stages() if stage.comparison]
    if compared:
        yield f"against the base, {base[:10]}:", "finding"
    for job, stage, found in compared:
        yield printable(f"    {job.name} / {stage.name}: {against_base(stage)}"), _TONES.get(found.outcome, "note")
        for hunk in set(hunks(found.causes[:1])) - set(hunks(stage.causes[:_HUNKS])):
            yield from hunk_lines(hunk, " " * 6)


def summary(result: RunResult, folder: Path | None = None, with_checks: bool = True) -> Iterator[Line]:
    # Failures come last, so that they are on the screen when the run ends.
    for job in sorted(result.jobs, key=lambda job: job.status != "passed"):
        for stage in job.stages:
            yield headline(job.name, stage), stage.status
            for line, tone in _stage_lines(stage, with_checks):
                yield "    " + printable(line).replace("\n", "\n    "), tone
    if result.base:
        yield from _base_lines(result, result.base)
    for notice in result.notices:
        yield printable(f"note: {notice}"), "note"
    total = totals(result)
    if saved := sum(stage.steps_saved for _, stage in result.all_stages()):
        total += f"; {saved} steps saved"
    if gpu_seconds := round(sum(stage.gpu_seconds_saved for _, stage in result.all_stages())):
        total += f", about {gpu_seconds} GPU-seconds"
    yield f"{result.status}: {total}", result.status
    if folder is not None:
        yield printable(f"run {result.run} is in {folder}"), ""
