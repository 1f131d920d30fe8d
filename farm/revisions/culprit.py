"""Says what the first bad commit of a bisection broke, and with which of its lines."""

from collections.abc import Sequence
from dataclasses import replace

from farm.driver.code_state import CodeState
from farm.driver.comparisons import RECORD
from farm.driver.source_changes import add_changes
from farm.judging.causes.comparison import compare
from farm.model.causes import Cause
from farm.model.result import StageResult
from farm.revisions.repository import Repository
from farm.revisions.trials import Trial

_MAX_CAUSES = 3


def causes_in_commit(repository: Repository, bad: Trial, stage: StageResult, trials: Sequence[Trial]) -> list[Cause]:
    """`stage` is the one that failed in the trial `bad`."""
    names, parent = (bad.result.jobs[0].name, stage.name), repository.first_parent(bad.commit)
    causes = _against_parent(bad, stage, names, [each for each in trials if each.commit == parent]) or stage.causes
    causes = [replace(cause, commit="", hunk="", change="") for cause in causes[:_MAX_CAUSES]]
    ran = CodeState.of(bad.traces.get(names))
    add_changes(causes, causes[:1], repository.root, ran, replace(ran, commit=parent))
    return [cause for cause in causes if cause.part != "unknown" or cause.hunk]


def _against_parent(bad: Trial, stage: StageResult, names: tuple[str, str], parents: list[Trial]) -> list[Cause]:
    """The stage was compared with the good end, and harmless commits since then may have changed an earlier part.

    A single run of the parent cannot tell a change from noise, so it serves only where the parent's own comparison
    with the good end found something.
    """
    stages = (each for trial in parents for each in trial.result.jobs[0].stages if each.name == stage.name)
    if not any(each.comparison and each.comparison.outcome in ("noise", "different") for each in stages):
        return []
    traces = {trial.result.run: trial.traces.get(names) for trial in parents}
    records = {run: trace.facts[RECORD] for run, trace in traces.items() if trace and RECORD in trace.facts}
    own = bad.traces.get(names)
    if not (records and own and RECORD in own.facts):
        return []
    said = {each.message for each in stage.findings + stage.warnings}
    found = compare(own.facts[RECORD], records).causes
    return [*(cause for cause in stage.causes if cause.message in said), *found] or [_UNKNOWN]


_UNKNOWN = Cause(part="unknown", message="nothing in the first updates differs from those of the commit before")
