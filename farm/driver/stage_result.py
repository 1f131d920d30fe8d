"""Turns a stage's last attempt into what result.json says of the stage."""

from dataclasses import dataclass, field
from pathlib import Path

from farm.driver.code_state import CodeState
from farm.driver.comparisons import summarise
from farm.driver.source_changes import add_changes
from farm.history.records import BaselineLookup, Provenance, StageKey
from farm.model.context import StageInfo
from farm.model.paths import StageFolder
from farm.model.result import RunResult, StageResult
from farm.model.verdict import Verdict
from farm.runner.messages import Outcome
from farm.util.excerpts import lines_around


@dataclass
class JudgedAttempt:
    verdict: Verdict
    outcome: Outcome
    key: StageKey
    lookup: BaselineLookup
    packages: dict[str, str]
    seconds: float
    code: CodeState = field(default_factory=CodeState)

    @property
    def failed(self) -> bool:
        return self.verdict.status in ("regressed", "crashed")

    @property
    def stands_despite_signals(self) -> bool:
        """True if no signal from outside can have made the verdict, because the farm itself ended the command."""
        stalled = any(finding.stall for finding in self.verdict.findings)
        return self.outcome.how in ("stopped", "cancelled", "lost") and not stalled


def add_source_changes(judged: JudgedAttempt, folder: Path) -> None:
    """Asks git for the change behind each cause. This blocks, so the driver calls it in a thread."""
    verdict, trusted = judged.verdict, judged.lookup.baseline.recent
    judged.code.add_to(verdict.trace)
    compared = verdict.comparison.causes if verdict.comparison and verdict.comparison.outcome == "different" else []
    if trusted and (verdict.causes or compared):
        good = CodeState.of(trusted[-1], judged.lookup.last_good)
        # A warning may be the same every night, so an edit that nothing ties to it says nothing about it.
        likeliest = [*verdict.causes[: judged.failed], *compared[:1]]
        note = add_changes([*verdict.causes, *compared], likeliest, folder, judged.code, good)
        verdict.notices += [note] if note and judged.failed else []


def fill_result(
    result: StageResult, judged: JudgedAttempt, info: StageInfo, run: RunResult, folder: StageFolder
) -> None:
    result.apply_verdict(judged.verdict)
    result.comparison = summarise(judged.verdict.comparison, judged.verdict.trace, judged.lookup.baseline.recent)
    result.checkpoint = judged.outcome.checkpoint
    for finding in result.findings:
        finding.log = lines_around(folder.log(), finding.line)
    result.untrusted = judged.verdict.untrusted
    if result.untrusted:
        advice = "if that is the new normal, `farm accept` the run"
        result.notices.append(f"this run does not join the baseline: {result.untrusted} ({advice})")
    result.notices += judged.lookup.notices
    if judged.lookup.reset:
        result.notices.append(f"the baseline starts afresh: {judged.lookup.reset}")
    if (good := judged.lookup.last_good) and result.findings:
        now = Provenance(commit=run.commit, dirty=run.dirty, packages=judged.packages)
        result.last_good_run, result.last_good_commit = good.run, good.commit
        result.changes, result.changed_packages = now.changes_since(good), now.packages_changed_since(good)
    result.stopped_early = judged.outcome.how == "stopped"
    origin = info.from_step or 0
    ends = [end for end in (info.steps, info.exit_after and origin + info.exit_after) if end]
    if result.stopped_early and ends:
        result.steps_saved = max(min(ends) - (result.last_step or origin), 0)
        result.gpu_seconds_saved = round(result.steps_saved * judged.verdict.step_seconds * result.gpus, 3)
