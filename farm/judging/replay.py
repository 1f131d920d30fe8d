"""Judges saved files with the checks that judge a live stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.events import Event
from farm.judging.judge import Judge
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import Verdict
from farm.readers.files import read_file
from farm.util.errors import InputError


def open_source(source: Path | str, context: Context, patterns: Sequence[str] = ()) -> Iterator[Event]:
    """Reads the events of a file, of standard input (`-`) or of a `wandb://` run."""
    stage = context.stage
    if str(source).startswith("wandb://"):
        from farm.readers.wandb import read_wandb_run

        return read_wandb_run(str(source), stage.series.get("step"))
    return read_file(source, patterns, step_name=stage.series.get("step"), from_step=stage.from_step)


def judge_file(path: Path | str, context: Context, patterns: Sequence[str] = ()) -> Verdict:
    judge = Judge(context)
    judge.feed(open_source(path, context, patterns))
    verdict = judge.finish(Ending())
    verdict.trace.run = str(path)
    return verdict


def trace_of(path: Path | str, context: Context | None = None, patterns: Sequence[str] = ()) -> Trace:
    """Reads a file's curves, to use as a baseline or as the original of a resumed run."""
    trace = judge_file(path, context or Context(), patterns).trace
    if not trace.curves:
        raise InputError(f"{path} has no metrics to compare with")
    return trace
