"""Judges saved logs and metric files."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.api.arguments import PathLike, chosen_checks, stage_info, texts, valid_patterns
from farm.checks.custom import describe_broken_check, line_in_custom_check
from farm.judging.replay import judge_file, trace_of
from farm.model.context import MIN_RUNS, Baseline, Context
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Finding, Verdict
from farm.util.credentials import credentials
from farm.util.errors import InputError
from farm.util.excerpts import lines_around
from farm.util.masking import KNOWN

log = logging.getLogger(__name__)


def check(
    files: PathLike | Sequence[PathLike],
    *,
    baseline: Sequence[PathLike] | None = None,
    require_baseline: bool = False,
    resume_of: PathLike | None = None,
    from_step: int | None = None,
    asserts: Sequence[str] | None = None,
    checks: Mapping[str, Any] | str | None = None,
    steps: int | None = None,
    profile: str = "auto",
    series: Mapping[str, str] | None = None,
    patterns: Sequence[str] | None = None,
    kind: str | None = None,
    strict: bool = False,
) -> RunResult:
    """Judges each file as a job with one stage, as `farm check` does. The arguments are that command's flags."""
    KNOWN.add(credentials(os.environ))
    if not texts(files):
        raise InputError("there are no files to check")
    if kind not in (None, "train", "resume", "infer", "command"):
        raise InputError(f"--kind takes train, resume, infer or command, not {kind!r}")
    if resume_of and kind not in (None, "resume"):
        raise InputError(f"--resume-of judges a resumed run, so it does not go with --kind {kind}")
    kind = kind or ("resume" if resume_of or from_step else "train")
    chosen, sources = chosen_checks(checks, asserts)
    regexes = valid_patterns(patterns)
    info = stage_info(series, profile, kind=kind, steps=steps, from_step=from_step)
    reading = Context(stage=stage_info(series, profile, resumed_at=(from_step,) if from_step else ()))
    trusted = [trace_of(each, reading, regexes) for each in texts(baseline)]
    context = Context(
        stage=info,
        baseline=Baseline.of(trusted),
        original=trace_of(texts(resume_of)[0], reading, regexes) if resume_of else None,
        checks=chosen,
        custom_checks=sources,
        strict=strict,
    )
    result = RunResult(suite="check")
    for file in texts(files):
        stage = StageResult(name=kind, kind=kind, steps=steps, attempts=1)
        try:
            verdict = judge_file(file, context, regexes)
        except Exception as error:
            if not line_in_custom_check(error):
                raise
            broken = Finding(check="farm", code="not-judged", message=describe_broken_check(error))
            verdict = Verdict(status="error", findings=[broken])
        for reason in verdict.series_reasons:
            log.info("%s: %s", file, reason)
        stage.apply_verdict(verdict)
        _note_missing_baseline(stage, len(trusted), require_baseline)
        for finding in stage.findings:
            finding.log = lines_around(Path(file), finding.line) if finding.line else []
        result.jobs.append(JobResult(name=file.encode(errors="replace").decode(), stages=[KNOWN.value(stage)]))
    result.ended = time.time()
    result.update_status()
    return result


def _note_missing_baseline(stage: StageResult, files: int, required: bool) -> None:
    problem = stage.no_baseline
    if not files:
        # Nothing is stored, so there is nothing that these checks could go on to learn.
        stage.checks = [each for each in stage.checks if each.status != "learning"]
    if files < MIN_RUNS and ((files and problem) or required):
        problem = f"no comparison was made: it takes at least {MIN_RUNS} files to learn how much runs vary"
        stage.notices.append(f"--baseline: {problem}")
    if problem and (required or files >= MIN_RUNS) and stage.status == "passed":
        stage.add_error("no-baseline", f"--baseline: {problem}")
