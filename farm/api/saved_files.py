"""Judges saved logs and metric files."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.api.arguments import PathLike, chosen_checks, stage_info, texts, valid_patterns
from farm.checks.custom import describe_broken_check, line_in_custom_check
from farm.judging.replay import comparable, judge_file, judge_runs, named_metrics
from farm.model.context import MIN_RUNS, Baseline, Context, Trace
from farm.model.result import JobResult, RunResult, StageResult
from farm.model.verdict import Finding, Verdict
from farm.util.advice import Caller, reword, rewording_errors
from farm.util.credentials import credentials
from farm.util.errors import InputError
from farm.util.excerpts import lines_around
from farm.util.masking import KNOWN

log = logging.getLogger(__name__)
_CALLER: ContextVar[Caller] = ContextVar("caller", default="python")


@contextmanager
def called_as(caller: Caller) -> Iterator[None]:
    """Lets the command line use `check` and get advice in flags, with no argument that programs would see."""
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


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
    """Judges each run in the files as a job with one stage, as `farm check` does. The arguments are its flags."""
    KNOWN.add(credentials(os.environ))
    with rewording_errors(caller := _CALLER.get()):
        if not texts(files):
            raise InputError("there are no files to check")
        if kind not in (None, "train", "resume", "infer", "command"):
            raise InputError(f"--kind takes train, resume, infer or command, not {kind!r}")
        if resume_of and kind not in (None, "resume"):
            raise InputError(f"--resume-of judges a resumed run, so it does not go with --kind {kind}")
        kind = kind or ("resume" if resume_of or from_step else "train")
        chosen, sources = chosen_checks(checks, asserts)
        regexes = valid_patterns(patterns)
        info = stage_info(series, profile, kind=kind, steps=steps, from_step=from_step, caller=caller)
        context = Context(stage=info, checks=chosen, custom_checks=sources, strict=strict)
        named = named_metrics(context)
        reading = Context(stage=stage_info(series, profile, resumed_at=(from_step,) if from_step else ()))
        trusted = [comparable(run) for each in texts(baseline) for run in judge_runs(each, reading, regexes, named)]
        original = comparable(judge_file(texts(resume_of)[0], reading, regexes, named)) if resume_of else None
        context = replace(context, baseline=Baseline.of(trusted), original=original)
        result = RunResult(suite="check")
        for file in texts(files):
            for verdict in _judge(file, context, regexes):
                stage = StageResult(name=kind, kind=kind, steps=steps, attempts=1)
                stage.apply_verdict(verdict)
                _note_missing_baseline(stage, len(trusted), require_baseline, caller)
                name = verdict.trace.run.encode(errors="replace").decode()
                result.jobs.append(KNOWN.value(JobResult(name=name, stages=[stage])))
    result.ended = time.time()
    result.update_status()
    return result


def _judge(file: str, context: Context, patterns: Sequence[str]) -> list[Verdict]:
    try:
        verdicts = judge_runs(file, context, patterns)
    except Exception as error:
        if not line_in_custom_check(error):
            raise
        broken = Finding(check="farm", code="not-judged", message=describe_broken_check(error))
        return [Verdict(status="error", findings=[broken], trace=Trace(run=file))]
    for verdict in verdicts:
        for reason in verdict.series_reasons:
            log.info("%s: %s", verdict.trace.run, reason)
        for finding in verdict.findings:
            finding.log = lines_around(Path(file), finding.line) if finding.line else []
    return verdicts


def _note_missing_baseline(stage: StageResult, files: int, required: bool, caller: Caller) -> None:
    problem = stage.no_baseline
    if not files:
        # Nothing is stored, so there is nothing that these checks could go on to learn.
        stage.checks = [each for each in stage.checks if each.status != "learning"]
    if files < MIN_RUNS and ((files and problem) or required):
        problem = f"no comparison was made: it takes at least {MIN_RUNS} runs to learn how much runs vary"
        stage.notices.append(reword(f"--baseline: {problem}", caller))
    if problem and (required or files >= MIN_RUNS) and stage.status == "passed":
        stage.add_error("no-baseline", reword(f"--baseline: {problem}", caller))
