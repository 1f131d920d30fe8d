"""Judges saved files with the checks that judge a live stage."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.events import Event
from farm.judging.judge import Judge
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import Verdict
from farm.readers.files import read_file
from farm.util.errors import InputError

LARGE_FILE_BYTES = 32 << 20


def open_source(source: Path | str, context: Context, patterns: Sequence[str] = ()) -> Iterator[Event]:
    """The events of whatever a FILE argument names."""
    stage = context.stage
    if str(source).startswith("wandb://"):
        from farm.readers.wandb import read_wandb_run

        return read_wandb_run(str(source), stage.series.get("step"))
    events = read_file(source, patterns, step_name=stage.series.get("step"), from_step=stage.from_step)
    if sys.platform == "linux" and os.path.isfile(source) and os.path.getsize(source) > LARGE_FILE_BYTES:
        from farm.readers.ahead import read_ahead

        return read_ahead(events)
    return events


def judge_file(path: Path | str, context: Context, patterns: Sequence[str] = ()) -> Verdict:
    judge = Judge(context)
    judge.feed(open_source(path, context, patterns))
    verdict = judge.finish(Ending())
    verdict.trace.run = str(path)
    return verdict


def trace_of(path: Path | str, context: Context | None = None, patterns: Sequence[str] = ()) -> Trace:
    """A file as something to compare with."""
    trace = judge_file(path, context or Context(), patterns).trace
    if not trace.curves:
        raise InputError(f"{path} has no metrics to compare with")
    return trace
