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
from farm.model.paths import RunFolder, write_atomically
from farm.model.result import JobResult, RunResult, StageResult
from farm.reports import drawing
from farm.reports.status_history import FAILED, StatusHistory
from farm.reports.summary import progress, remarks, sparkline
from farm.util.excerpts import printable
from farm.util.text import show_duration

if TYPE_CHECKING:
    from jinja2 import Template

_SYMBOLS = {"passed": "✓", "regressed": "✗", "crashed": "✗", "error": "!", "running": "▶", "cancelled": "■"}
_CHARTED_FAILURES, _CHARTED_PASSES = 100, 24


@cache
def _template() -> Template:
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
        "pick": lambda run, statuses: statuses.get(run, "absent"),
        "symbol": lambda status: _SYMBOLS.get(status, "·"),
        "moment": lambda seconds, form="%Y-%m-%d %H:%M UTC": time.strftime(form, time.gmtime(seconds)),
    }
    return environment.get_template("report.html.j2")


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


def _commands(result: RunResult, job: JobResult, stage: StageResult) -> dict[str, str]:
    commands, run = {}, job.kept_from or result.run
    if result.suite_path:
        commands["Run it again"] = ["farm", "run", result.suite_path, "-k", job.name]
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
            "commands": _commands(result, job, stage),
        }
        for index, (job, stage) in enumerate(failed)
    ]
    passed = [(job, stage) for job, stage in stages if stage.status == "passed" and stage.sketch][:_CHARTED_PASSES]
    now = result.ended or time.time()
    page = _template().render(
        result=result,
        notices=notices,
        counts=Counter(job.status for job in result.jobs),
        stages=stages,
        failures=failures,
        passes=[(job, stage, _drawings(folder, job, stage, notices)) for job, stage in passed],
        status_history=status_history,
        lanes=drawing.timeline(result, now),
        seconds=now - result.started,
        gpu_seconds=sum(stage.seconds * stage.gpus for _, stage in stages),
        saved_seconds=sum(stage.gpu_seconds_saved for _, stage in stages),
        saved_steps=sum(stage.steps_saved for _, stage in stages),
        frame=drawing,
    )
    write_atomically(folder.report, printable(page).encode())
