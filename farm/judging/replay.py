"""Judges saved files with the checks that judge a live stage."""

from collections.abc import Sequence
from pathlib import Path

from farm.judging.judge import Judge
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import Verdict
from farm.readers.files import read_file
from farm.util.errors import InputError


def judge_file(path: Path | str, context: Context, patterns: Sequence[str] = ()) -> Verdict:
    """Judges a file, standard input (`-`) or a `wandb://` run."""
    judge, step_name = Judge(context), context.stage.series.get("step")
    if str(path).startswith("wandb://"):
        from farm.readers.wandb import read_wandb_run

        judge.feed(read_wandb_run(str(path), step_name))
    else:
        judge.feed(read_file(path, patterns, step_name=step_name, from_step=context.stage.from_step))
    verdict = judge.finish(Ending())
    verdict.trace.run = str(path)
    return verdict


def trace_of(path: Path | str, context: Context | None = None, patterns: Sequence[str] = ()) -> Trace:
    """Reads a file's curves, to use as a baseline or as the original of a resumed run."""
    trace = judge_file(path, context or Context(), patterns).trace
    if not trace.curves:
        raise InputError(f"{path} has no metrics to compare with")
    return trace
