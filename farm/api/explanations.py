"""Gathers what `farm explain` prints, from a run's folder or from the history."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from farm.api.run_lookup import FoundRun, NoSuchRun
from farm.driver.code_state import CodeState
from farm.driver.comparisons import RECORD, summarise
from farm.driver.options import Options
from farm.driver.secrets import hide_secrets
from farm.driver.source_changes import add_changes
from farm.history import open_history
from farm.judging.causes.comparison import compare
from farm.model.causes import Comparison
from farm.model.context import Trace
from farm.model.paths import RunFolder
from farm.model.result import StageResult
from farm.reports.explanation import Explanation
from farm.suite.loader import load_plan
from farm.util.errors import InputError, did_you_mean
from farm.util.masking import KNOWN
from farm.util.private_text import likely_secrets
from farm.util.text import show_names

if TYPE_CHECKING:
    from farm.history.store import History

Names = tuple[str, str]
"""A job's name and a stage's."""
_GOOD_RUN = re.compile(r"the (last )?good run\b")
_NO_RECORD = "has no record of its first updates: it is from an earlier release, had no probe, or made no torch update"


class _SavedRun:
    def __init__(self, name: str, history: Callable[[], "History"]) -> None:
        self._history = history
        self.folder: RunFolder | None = None
        self.suite = Path("farm.yaml").absolute()
        self.stages: dict[Names, StageResult] = {}
        try:
            found = FoundRun(name)
        except NoSuchRun as missing:
            self._read_history(name, missing)
            return
        result = found.result(found.refresh())
        self.id, self.folder = result.run, found.folder
        self.stages = {(job.name, stage.name): stage for job, stage in result.all_stages()}
        if result.suite_path and Path(result.suite_path).is_file():
            self.suite = Path(result.suite_path).absolute()

    def learn_secrets(self) -> None:
        """A run masks its secrets in all that it stores, but source that is read from git now may hold them too."""
        KNOWN.add(likely_secrets(os.environ))
        with suppress(InputError):
            hide_secrets(load_plan(self.suite), Options())

    def _read_history(self, name: str, missing: NoSuchRun) -> None:
        try:
            stored = self._history().stages_of(name)
        except InputError as error:
            raise InputError(f"{missing}; {error}") from None
        if not stored:
            raise InputError(f"the history has no stage of run {name}")
        self.id = stored[0].run
        for (job, stage), (status, last_step, findings) in self._history().verdicts(self.id).items():
            self.stages[job, stage] = StageResult(name=stage, status=status, last_step=last_step, findings=findings)

    def trace(self, names: Names) -> Trace | None:
        return self.folder.stage(*names).read_record() if self.folder else self.with_trusted(names)[0]

    def with_trusted(self, names: Names) -> tuple[Trace | None, list[Trace]]:
        return self._history().with_trusted_runs(self.id, *names)


def explain(run: str, job: str | None, against: str | None, history: str | None) -> tuple[str, list[Explanation]]:
    """Returns the run's id, and its chosen stages. The history is opened only for a run that has no folder."""
    with ExitStack() as stack:
        store = cache(lambda: stack.enter_context(open_history(history)))
        own, other = _SavedRun(run, store), against is not None and _SavedRun(against, store)
        chosen = _choose(own, job, wants_all=bool(other))
        if other:
            if other.id == own.id:
                raise InputError(f"--against names the same run, {own.id}")
            found = [_against(own, names, other, theirs) for names, theirs in _pair(chosen, other)]
        else:
            found = [
                _as_judged(own, own.folder, names) if own.folder else _from_history(own, names) for names in chosen
            ]
        return own.id, KNOWN.value(found)


def _choose(run: _SavedRun, job: str | None, wants_all: bool) -> list[Names]:
    jobs = list(dict.fromkeys(name for name, _ in run.stages))
    matching = [job] if job in jobs else [name for name in jobs if (job or "") in name]
    if not matching:
        advice = did_you_mean(job or "", jobs) or f"; its jobs are {show_names(jobs, 12)}"
        raise InputError(f"no job of run {run.id} has {job!r} in its name{advice}")
    chosen = [names for names in run.stages if names[0] in matching]
    faulty = [names for names in chosen if run.stages[names].findings or run.stages[names].warnings]
    return faulty if faulty and not (job or wants_all) else chosen


def _pair(chosen: list[Names], other: _SavedRun) -> list[tuple[Names, Names]]:
    if len(chosen) == len(other.stages) == 1:
        return [(chosen[0], next(iter(other.stages)))]
    if pairs := [(names, names) for names in chosen if names in other.stages]:
        return pairs
    raise InputError(f"run {other.id} has none of these stages: {show_names(map(' / '.join, chosen))}")


def _as_judged(run: _SavedRun, folder: RunFolder, names: Names) -> Explanation:
    stage, notes = run.stages[names], []
    comparison = folder.stage(*names).read_comparison()
    if stage.status in ("pending", "running"):
        notes.append("it has not ended yet")
    elif comparison is None and stage.attempts and stage.kind in ("train", "resume"):
        has_file = folder.stage(*names).comparison.exists()
        notes.append("its comparison.json is damaged" if has_file else f"this run {_NO_RECORD}")
    elif comparison and not comparison.against:
        notes.append("it had no trusted run to be compared with; name another run with --against")
    return Explanation.of(names[0], stage, comparison, notes)


def _from_history(run: _SavedRun, names: Names) -> Explanation:
    notes = ["only the history has this run, so its warnings are not known, and it was compared anew"]
    trace, trusted = run.with_trusted(names)
    if not trusted:
        notes.append("no trusted run came before it; name another run with --against")
    return _compared(run, names, trace, trusted, notes)


def _against(run: _SavedRun, names: Names, other: _SavedRun, theirs: Names) -> Explanation:
    trace = other.trace(theirs)
    notes = ["one run cannot show what varies by itself, so seed both runs if the script does not"]
    if not (trace and RECORD in trace.facts):
        notes = [f"run {other.id} {_NO_RECORD}"]
    found = _compared(run, names, run.trace(names), [replace(trace, run=other.id)] if trace else [], notes)
    # The run that the user names need not be a good one.
    found.summary, found.changes = _GOOD_RUN.sub("the other run", found.summary), []
    for cause in found.causes + found.differences:
        cause.message, cause.change = (_GOOD_RUN.sub("the other run", each) for each in (cause.message, cause.change))
    return found


def _compared(run: _SavedRun, names: Names, trace: Trace | None, others: list[Trace], notes: list[str]) -> Explanation:
    stage, comparison = run.stages[names], Comparison()
    records = {each.run: each.facts[RECORD] for each in others if RECORD in each.facts}
    if not (trace and RECORD in trace.facts):
        notes.append(f"this run {_NO_RECORD}")
    elif records:
        comparison = compare(trace.facts[RECORD], records)
    named = [(each.cause, each.message) for each in stage.findings + stage.warnings_to_show if each.cause]
    causes = [replace(cause, message=cause.message or said, commit="", hunk="", change="") for cause, said in named]
    causes += comparison.causes
    if trace and others:
        likeliest = comparison.causes[:1] if comparison.outcome == "different" else []
        run.learn_secrets()
        note = add_changes(causes, likeliest, run.suite.parent, CodeState.of(trace), CodeState.of(others[-1]))
        notes += [note] if note and causes else []
    stage = replace(stage, causes=causes, comparison=summarise(comparison, trace, others) if trace else None)
    return Explanation.of(names[0], stage, comparison, notes)
