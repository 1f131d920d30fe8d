"""Finds the first commit at which a job fails in one particular way."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from farm.checks.registry import builtin_checks
from farm.driver.baselines import BaselineProvider
from farm.model.context import MIN_RUNS
from farm.model.plan import JobPlan, Plan
from farm.model.result import StageResult
from farm.model.verdict import Finding
from farm.revisions.suspects import Answer, Suspects
from farm.revisions.trials import Trial, Trials, baselines_of, is_noisy, why_not_passed
from farm.util.text import plural

if TYPE_CHECKING:
    from farm.history.store import History

_MAX_AT_ONCE = 31
_VOTES = 3


@dataclass
class Bisection:
    job: str
    good: str
    bad: str
    first_bad: str | None = None
    candidates: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why, by commit."""
    failure: str = ""
    message: str = ""
    rounds: int = 0
    """After the ends were confirmed."""
    trials: int = 0
    steps: int = 0


def _failures(trial: Trial) -> dict[object, tuple[StageResult, Finding]]:
    """A trial's findings, each under a key that is equal for findings of the same fault."""
    failures: dict[object, tuple[StageResult, Finding]] = {}
    for stage in (stage for stage in trial.result.jobs[0].stages if stage.failed):
        for finding in stage.findings:
            if check := builtin_checks().get(finding.check):
                signature = check.signature(finding)
            else:
                signature = finding.code, finding.series, finding.observed if stage.status == "crashed" else None
            failures[stage.name, finding.check, signature] = stage, finding
    return failures


class Bisector:
    def __init__(self, trials: Trials, plan: Plan, job: JobPlan, history: History | None) -> None:
        self._trials, self._job, self._tell, self._history = trials, job, trials.say, history
        self._plan = replace(plan, jobs=(job,), wandb=None)
        self._records = BaselineProvider(history=history)
        self._signature: object = None
        self._borderline_after = float("inf")
        self._noisy = False
        self._doubted: set[str] = set()

    async def run(self, good: str, bad: str) -> Bisection:
        found, first = Bisection(self._job.name, good, bad), len(self._trials.done)
        suspects = Suspects(self._trials.repository.between(good, bad))
        found.message = await self._confirm_ends(found)
        if not found.message:
            await self._search(suspects, found)
        done = self._trials.done[first:]
        found.trials = len(done)
        origins = {stage.name: stage.info.from_step or 0 for stage in self._job.stages}
        stages = [stage for trial in done for stage in trial.result.jobs[0].stages]
        found.steps = sum(max((stage.last_step or 0) - origins[stage.name], 0) for stage in stages)
        if reason := self._trials.interruption.reason:
            found.first_bad, found.message = None, f"{reason}; {plural(len(suspects.remaining()), 'commit')} left"
        return found

    async def _confirm_ends(self, found: Bisection) -> str:
        trials, plan = self._trials, self._plan
        self._tell(f"confirming the good end, {trials.repository.describe(found.good)}")
        stored = self._history.recent(100, plan.name) if self._history else []
        goods = []
        if len({each.run for each in stored if each.job == self._job.name and each.trusted}) >= MIN_RUNS:
            goods = await trials.repeat(plan, found.good, 1, self._records)
        if not goods or any(stage.no_baseline for stage in goods[0].result.jobs[0].stages):
            goods = await trials.learn(plan, found.good)
            self._records = BaselineProvider(baselines=baselines_of(goods))
        if failed := next((trial for trial in goods if trial.result.status != "passed"), None):
            return _failing_good_end(failed)
        self._tell(f"confirming the bad end, {trials.repository.describe(found.bad)}")
        bads = await trials.repeat(plan, found.bad, 1, self._records)
        if bads[0].result.status == "passed":
            bads, self._noisy = await trials.repeat(plan, found.bad, _VOTES - 1, self._records), True
        if not all(map(_failures, bads)):
            problem = next(filter(None, (why_not_passed(each.result) for each in bads if not _failures(each))), "")
            fails = sum(bool(_failures(each)) for each in bads)
            rare = f"the fault does not reproduce: the bad commit failed in {fails} of {_VOTES} runs"
            return f"the bad commit could not be judged: {problem}" if problem else rare
        self._signature, (stage, finding) = next(iter(_failures(bads[0]).items()))
        found.failure = f"{stage.name}: {finding.check}: {finding.message}"
        self._tell(f"looking for {found.failure}")
        check = builtin_checks().get(finding.check)
        self._noisy |= (check is not None and "quiet-machine" in check.needs) or any(
            map(is_noisy, self._records.served)
        )
        self._narrow(stage, finding)
        return ""

    def _narrow(self, failed: StageResult, finding: Finding) -> None:
        """Keeps only the stages that the failure needs, and only the steps."""
        needed, stages = {failed.name}, []
        whole_run = [name for name, check in builtin_checks().items() if "whole-run" in check.needs]
        can_end_early = failed.status == "regressed" and finding.check not in whole_run
        for stage in reversed(self._job.stages):
            if stage.name == failed.name and finding.step and can_end_early:
                seen_after = max(finding.step - (stage.info.from_step or 0), 1)
                self._borderline_after = finding.step + seen_after / 2 + 2
                bound = min(2 * seen_after + 10, stage.info.exit_after or 2**62)
                checks = stage.checks | dict.fromkeys(whole_run, False)
                stage = replace(stage, info=replace(stage.info, exit_after=bound), checks=checks)
            if stage.name in needed:
                needed.update(stage.needs)
                stages.append(replace(stage, retry_failures=0))
        self._plan = replace(self._plan, jobs=(replace(self._job, stages=tuple(reversed(stages))),))

    async def _search(self, suspects: Suspects, found: Bisection) -> None:
        slots = min(self._trials.cluster.pool.slots(stage.resources) for stage in self._plan.jobs[0].stages)
        while not self._trials.interruption.reason:
            commits = suspects.choose(max(1, min(slots, _MAX_AT_ONCE)))
            repeats = [] if commits else self._to_repeat(suspects)
            if not commits and not repeats:
                break
            found.rounds += 1
            what = f"trying {len(commits)}" if commits else "repeating the results that decide it"
            self._tell(f"round {found.rounds}: {plural(len(suspects.remaining()), 'commit')} left; {what}")
            await self._round(commits or repeats, suspects, found, cancels=bool(commits))
        found.candidates = suspects.remaining()
        if len(found.candidates) == 1:
            found.first_bad = found.candidates[0]
            found.message = f"the first bad commit is {self._trials.repository.describe(found.first_bad)}"
        else:
            listed = "; ".join(map(self._trials.repository.describe, found.candidates[:20]))
            found.message = f"some commits cannot be judged, so the first bad one is any of: {listed}"

    def _to_repeat(self, suspects: Suspects) -> list[str]:
        """The answers on either side of the boundary decide it, so those that may be flukes are put to a vote."""
        remaining = suspects.remaining()
        boundary = {remaining[-1], *(parent for commit in remaining for parent in suspects.parents[commit])}
        doubtful = [each for each in sorted(boundary) if self._noisy or each in self._doubted]
        tried = [commit for commit in doubtful if suspects.answer(commit) in ("good", "bad")]
        return [commit for commit in tried for _ in range(_VOTES - len(suspects.answers[commit]))]

    async def _round(self, commits: list[str], suspects: Suspects, found: Bisection, cancels: bool) -> None:
        trials = [self._trials.new(self._plan, commit) for commit in commits]
        for finished in asyncio.as_completed([self._trials.run(self._plan, trial, self._records) for trial in trials]):
            trial = await finished
            if trial.result.status == "cancelled":
                continue
            answer = self._answer(trial)
            suspects.note(trial.commit, answer)
            if answer == "skip":
                found.skipped[trial.commit] = why_not_passed(trial.result)
            self._tell(f"  {answer:<4} {self._trials.repository.describe(trial.commit)}")
            remaining = set(suspects.remaining())
            for other in trials if cancels else ():
                if other.commit not in remaining and other.result.ended is None:
                    other.cancel("another trial has made it pointless")

    def _answer(self, trial: Trial) -> Answer:
        same = _failures(trial).get(self._signature) if self._signature else None
        if same and (same[1].step or 0) > self._borderline_after:
            self._doubted.add(trial.commit)
        return "bad" if same else "good" if trial.result.status == "passed" else "skip"


def _failing_good_end(trial: Trial) -> str:
    packages = [change for stage in trial.result.jobs[0].stages for change in stage.changed_packages]
    if packages and _failures(trial):
        return f"the good commit fails now too, so the fault follows a package and no commit: {'; '.join(packages)}"
    return f"the good commit does not pass: {why_not_passed(trial.result)}"
