"""Judges saved files with the checks that judge a live stage."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from farm.checks.asserts import parse_bound
from farm.events import Blank, Event, Load, Metrics
from farm.judging.judge import Judge
from farm.model.context import Context, Ending, Trace
from farm.model.verdict import Verdict
from farm.readers.files import SavedRun, read_runs
from farm.readers.headers import WALL_TIME
from farm.series.names import Kind, classify
from farm.util.errors import InputError
from farm.util.text import show_names

_SETTINGS = (Kind.OTHER, Kind.EPOCH, Kind.LR, Kind.MEMORY)


def named_metrics(context: Context) -> frozenset[str]:
    """The metrics that the user names, as a series, in an assertion or in a check's settings."""

    def texts_in(value: object) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            for each in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from texts_in(each)

    names = {*context.stage.series.values(), *texts_in(list(context.checks.values()))}
    bounds = (each for each in texts_in(context.checks.get("assert")) if each != "expressions")
    return frozenset(names | {parse_bound(each).metric for each in bounds})


def judge_runs(
    path: Path | str, context: Context, patterns: Sequence[str] = (), named: Collection[str] | None = None
) -> list[Verdict]:
    """Judges each run in a file, in standard input (`-`) or at a `wandb://` address. `trace.run` is the run's name."""
    series, named = context.stage.series, named_metrics(context) if named is None else named
    if str(path).startswith("wandb://"):
        from farm.readers.wandb import read_wandb_run

        runs = [SavedRun(str(path), read_wandb_run(str(path), series.get("step")))]
    else:
        runs = read_runs(
            path,
            patterns,
            step_name=series.get("step"),
            from_step=context.stage.from_step,
            loss=series.get("loss"),
            named=named,
        )
    verdicts, evidence = [], _Evidence(context, named)
    for run in runs:
        judge = Judge(context)
        judge.feed(evidence.watch(run.events))
        # What a check found while reading is a result, however little else the file holds.
        evidence.found |= bool(judge.findings)
        verdicts.append(judge.finish(Ending()))
        verdicts[-1].trace.run = run.name
    _expect_metrics(path, verdicts[0], evidence.found)
    codes = {tuple(finding.code for finding in verdict.findings) for verdict in verdicts}
    if codes == {("no-loss",)} and not evidence.may_lack_nan:
        names = show_names(verdicts[0].extremes, 12)
        raise InputError(f"{path}: it holds no loss, only {names}. Name the loss with `series: {{loss: NAME}}`")
    return verdicts


class _Evidence:
    """Looks for anything to judge. A stray `port=8080` in a file that should show training is not that."""

    def __init__(self, context: Context, named: Collection[str]) -> None:
        self._trains, self._named = context.stage.trains, named
        self.found = False
        self.may_lack_nan = False
        """True if a loss may have been left out for being NaN. A metric file of mere settings never had a loss."""

    def watch(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            self.found = self.found or self._counts(event)
            self.may_lack_nan = self.may_lack_nan or _comes_with_loss(event)
            yield event

    def _counts(self, event: Event) -> bool:
        if isinstance(event, Load):
            return not self._trains or bool(event.missing or event.unexpected or event.mismatched or event.failure)
        if not isinstance(event, Metrics) or not event.values:
            return False
        if event.step is not None or not self._trains:
            return True
        return any(name in self._named or classify(name)[0] not in _SETTINGS for name in event.values)


def _comes_with_loss(event: Event) -> bool:
    if isinstance(event, Metrics):
        return event.source != "file" or any(classify(name)[0] not in _SETTINGS for name in event.values)
    return isinstance(event, Blank)


def _expect_metrics(path: Path | str, verdict: Verdict, found: bool) -> None:
    """A file that shows nothing is the wrong file, or one that the farm cannot read. Neither is a regression."""
    names = [name for name in verdict.extremes if name != WALL_TIME]
    if not found:
        seen = [f"it gave only {show_names(names, 12)}"] if names else []
        advice = "Name the loss with `series: {loss: NAME}`" if names else "For a log, give a `patterns` regex"
        raise InputError("; ".join([f"{path}: no metrics could be read", *seen, *verdict.notices[:3]]) + f". {advice}")
    is_download = WALL_TIME in verdict.extremes and len(names) == 1
    if is_download and [finding.code for finding in verdict.findings] == ["no-loss"]:
        raise InputError(
            f"{path}: it holds the one metric {names[0]!r}, whose name is not that of a loss. "
            f"If it is the loss, say so with `series: {{loss: {names[0]}}}`"
        )


def judge_file(
    path: Path | str, context: Context, patterns: Sequence[str] = (), named: Collection[str] | None = None
) -> Verdict:
    """Judges a file that must hold one run."""
    first, *others = verdicts = judge_runs(path, context, patterns, named)
    if others:
        raise InputError(f"{path} must hold one run, but it holds {show_names(each.trace.run for each in verdicts)}")
    return first


def trace_of(path: Path | str, context: Context | None = None, patterns: Sequence[str] = ()) -> Trace:
    """Reads a file's curves, to use as a baseline or as the original of a resumed run."""
    return comparable(judge_file(path, context or Context(), patterns))


def comparable(verdict: Verdict) -> Trace:
    if not verdict.trace.curves:
        raise InputError(f"{verdict.trace.run} has no metrics to compare with")
    return verdict.trace
