"""report.html: one file with no scripts and nothing to fetch."""

from __future__ import annotations

import json
import shlex
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.judging.waivers import why_unacceptable
from farm.model.causes import other_differences
from farm.model.paths import RunFolder, write_atomically
from farm.model.result import JobResult, RunResult, StageResult
from farm.reports import causes, drawing, modules
from farm.reports.status_history import FAILED, StatusHistory
from farm.reports.summary import against_base, progress, remarks, sparkline
from farm.util.excerpts import printable
from farm.util.text import show_duration

if TYPE_CHECKING:
    from jinja2 import Environment

SYMBOLS = {"passed": "✓", "regressed": "✗", "crashed": "✗", "error": "!", "running": "▶", "cancelled": "■"}
SYMBOLS |= {"flaky": "↻", "accepted": "A"}
_CHARTED_FAILURES, _CHARTED_PASSES = 100, 24
# A large model's rows weigh 200 kB, so later stages show only the modules near the place where the runs part.
_FULLY_LISTED = 5
_LISTED_DIFFERENCES = 50


@cache
def templates() -> Environment:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": show_duration,
        "sparkline": sparkline,
        "progress": progress,
        "remarks": remarks,
        "against_base": against_base,
        "with_cause": causes.with_cause,
        "without_cause": causes.without_cause,
        "hunks": causes.hunks,
        "hunk_lines": lambda hunk: causes.hunk_lines(hunk, ""),
        "describe_cause": causes.describe_cause,
        "bar_length": modules.bar_length,
        "state_name": modules.STATES.get,
        "pick": lambda run, statuses: statuses.get(run, "absent"),
        "symbol": lambda status: SYMBOLS.get(status, "·"),
        "moment": lambda seconds, form="%Y-%m-%d %H:%M UTC": time.strftime(form, time.gmtime(seconds)),
    }
    environment.globals["frame"] = drawing
    return environment


def _drawings(folder: RunFolder, job: JobResult, stage: StageResult, notices: list[str]) -> list[drawing.Drawing]:
    try:
        return _draw(json.loads(folder.stage(job.name, stage.name).charts.read_bytes()), stage)
    except OSError:
        return []
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        notices.append(f"the charts of {job.name} / {stage.name} are damaged, so they are left out")
        return []


def _draw(charts: dict[str, Any], stage: StageResult) -> list[drawing.Drawing]:
    step = next((each.step for each in stage.findings if each.step is not None), None)
    marks = [] if step is None else [(step, f"{'stopped' if stage.stopped_early else 'failed'} at step {step}")]
    compared = {each.series for each in stage.findings} & {
        name for name in charts if charts[name]["band"] or charts[name]["original"]
    }
    views = [(name, as_gap) for name in charts for as_gap in (False, True)[: 1 + (name in compared)]]
    return [each for name, as_gap in views if (each := drawing.draw(name, charts[name], marks, as_gap))]


def _compared(folder: RunFolder, job: JobResult, stage: StageResult, index: int) -> dict[str, Any] | None:
    """`index` counts the stages that were drawn before this one."""
    found = folder.stage(job.name, stage.name).read_comparison() if index < _CHARTED_FAILURES else None
    if found is None or not found.against:
        return None
    differences = other_differences(found, stage.causes)
    return {
        "map": modules.lay_out(found.modules, with_folded_rows=index < _FULLY_LISTED),
        "differences": differences[:_LISTED_DIFFERENCES],
        "difference_count": len(differences),
        "notes": found.notes,
    }


def _commands(result: RunResult, job: JobResult, stage: StageResult) -> dict[str, str]:
    commands, run = {}, job.kept_from or result.run
    if result.suite_path:
        commands["Run it again"] = ["farm", "run", result.suite_path, "-k", job.name]
    if stage.comparison and stage.comparison.updates:
        commands["See all that differs"] = ["farm", "explain", result.run, "-k", job.name]
    if result.recorded and stage.status == "regressed" and not any(map(why_unacceptable, stage.findings)):
        commands["If the change is meant"] = ["farm", "accept", run, job.name]
    if result.suite_path and result.recorded and stage.last_good_commit not in (None, result.commit):
        commands["Find the commit"] = ["farm", "bisect", result.suite_path, "-k", job.name, "--run", run]
    return {purpose: shlex.join(words) for purpose, words in commands.items()}


def write_report(folder: RunFolder, result: RunResult, status_history: StatusHistory) -> None:
    stages, notices = result.all_stages(), list(result.notices)
    failed = sorted(((j, s) for j, s in stages if s.status in FAILED), key=lambda each: FAILED.index(each[1].status))
    failures: list[dict[str, Any]] = [
        {
            "job": job,
            "stage": stage,
            "since": status_history.failing_since(job.name),
            "drawings": _drawings(folder, job, stage, notices) if index < _CHARTED_FAILURES else [],
            "compared": _compared(folder, job, stage, index),
            "commands": _commands(result, job, stage),
        }
        for index, (job, stage) in enumerate(failed)
    ]
    passed = [(job, stage) for job, stage in stages if stage.status == "passed" and stage.sketch][:_CHARTED_PASSES]
    # A nightly run lists only the passing stages that changed, and a comparison of revisions lists all.
    outcomes = ("different", "noise", "identical", "unknown") if result.base else ("different",)
    changed = [(j, s) for j, s in stages if s.status == "passed" and s.comparison and s.comparison.outcome in outcomes]
    now = result.ended or time.time()
    template = templates().get_template("report.html.j2")
    page = template.render(
        result=result,
        notices=notices,
        counts=Counter(job.status for job in result.jobs),
        stages=stages,
        failures=failures,
        passes=[(job, stage, _drawings(folder, job, stage, notices)) for job, stage in passed],
        changed=[(*each, _compared(folder, *each, index)) for index, each in enumerate(changed, len(failed))],
        status_history=status_history,
        lanes=drawing.timeline(result, now),
        seconds=now - result.started,
        gpu_seconds=sum(stage.seconds * stage.gpus for _, stage in stages),
        saved_seconds=sum(stage.gpu_seconds_saved for _, stage in stages),
        saved_steps=sum(stage.steps_saved for _, stage in stages),
    )
    write_atomically(folder.report, printable(page).encode())
