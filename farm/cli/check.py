"""`farm check`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments


def check(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Logs, metric files, - or wandb://ENTITY/PROJECT/RUN.")
    ],
    as_json: arguments.AsJson = False,
    baseline: Annotated[
        list[str] | None, Option(metavar="FILE", help="A trusted run. Give three or more, oldest first.")
    ] = None,
    require_baseline: Annotated[bool, Option("--require-baseline", help="Exit 3 with under three.")] = False,
    resume_of: Annotated[str | None, Option(metavar="FILE", help="The run that these resume.")] = None,
    from_step: Annotated[int | None, Option(min=0, metavar="N", help="The step that they resume from.")] = None,
    asserts: arguments.Asserts = None,
    checks: arguments.Checks = None,
    steps: arguments.Steps = None,
    profile: arguments.Profile = "supervised",
    series: arguments.SeriesNames = None,
    patterns: arguments.Patterns = None,
    kind: Annotated[str | None, Option(metavar="KIND", help="train, resume, infer or command.")] = None,
) -> None:
    """Judge saved logs or metric files, each on its own, without Ray."""
    from farm.cli.one_stage import chosen_checks, stage_info, valid_patterns
    from farm.judging.replay import judge_file, trace_of
    from farm.model.context import MIN_RUNS, Baseline, Context
    from farm.model.paths import result_json
    from farm.model.result import JobResult, RunResult, StageResult
    from farm.model.verdict import Finding
    from farm.reports.terminal import print_summary
    from farm.util.errors import InputError
    from farm.util.excerpts import lines_around

    if kind not in (None, "train", "resume", "infer", "command"):
        raise InputError(f"--kind takes train, resume, infer or command, not {kind!r}")
    if resume_of and kind not in (None, "resume"):
        raise InputError(f"--resume-of judges a resumed run, so it does not go with --kind {kind}")
    chosen, sources = chosen_checks(checks, asserts)
    regexes = valid_patterns(patterns)
    kind = kind or ("resume" if resume_of or from_step else "train")
    info = stage_info(series, profile, kind=kind, steps=steps, from_step=from_step)
    reading = Context(stage=stage_info(series, profile, resumed_at=(from_step,) if from_step else ()))
    context = Context(
        stage=info,
        baseline=Baseline.of([trace_of(each, reading, regexes) for each in baseline or ()]),
        original=trace_of(resume_of, reading, regexes) if resume_of else None,
        checks=chosen,
        custom_checks=sources,
    )
    result = RunResult(suite="check")
    for file in files:
        stage = StageResult(name=kind, kind=kind, steps=steps, attempts=1)
        stage.take(judge_file(file, context, regexes))
        stage.checks = [each for each in stage.checks if baseline or each.status != "learning"]
        unjudged = [each.note for each in stage.checks if (each.name, each.status) == ("baseline", "learning")]
        too_few = len(baseline or ()) < MIN_RUNS
        if too_few and (unjudged or require_baseline):
            unjudged = [f"no comparison was made: it takes at least {MIN_RUNS} files to learn how much runs vary"]
            stage.notices.append(f"--baseline: {unjudged[0]}")
        if unjudged and (require_baseline or not too_few) and stage.status == "passed":
            stage.status, stage.findings = "error", [Finding(check="farm", message=f"--baseline: {unjudged[0]}")]
        for finding in stage.findings:
            finding.log = lines_around(Path(file), finding.line) if finding.line else []
        result.jobs.append(JobResult(name=file.encode(errors="replace").decode(), stages=[stage]))
    result.ended = time.time()
    result.settle()
    if as_json:
        sys.stdout.buffer.write(result_json(result))
    else:
        print_summary(result)
    raise Exit(result.exit_status)
