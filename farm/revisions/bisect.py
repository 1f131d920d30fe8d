"""Finds the first commit at which a job fails in one particular way."""

import asyncio
from dataclasses import dataclass, field, replace

from farm.checks.registry import builtin_checks
from farm.driver.baselines import BaselineProvider
from farm.model.causes import Cause
from farm.model.context import MIN_RUNS
from farm.model.plan import JobPlan, Plan
from farm.model.result import StageResult
from farm.model.verdict import Finding
from farm.revisions.candidates import Answer, Candidates
from farm.revisions.culprit import causes_in_commit
from farm.revisions.trials import Trial, Trials, baselines_of, is_noisy, why_not_passed
from farm.util.text import plural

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
    """The reason why each skipped commit could not be judged."""
    failure: str = ""
    message: str = ""
    causes: list[Cause] = field(default_factory=list)
    """What the first bad commit broke, likeliest first, each with that commit's own hunk."""
    rounds: int = 0
    """The number of rounds after the good and bad commits were confirmed."""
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
    def __init__(self, trials: Trials, plan: Plan, job: JobPlan, baselines: BaselineProvider) -> None:
        self._trials, self._job, self._baselines = trials, job, baselines
        self._plan = replace(plan, jobs=(job,), wandb=None)
        self._signature: object = None
        self._borderline_step = float("inf")
        self._noisy = False
        self._borderline: set[str] = set()

    async def run(self, good: str, bad: str) -> Bisection:
        found, first = Bisection(self._job.name, good, bad), len(self._trials.done)
        candidates = Candidates(self._trials.repository.between(good, bad))
        found.message = await self._confirm_ends(found)
        if not found.message:
            await self._search(candidates, found)
        done = self._trials.done[first:]
        found.trials = len(done)
        origins = {stage.name: stage.info.from_step or 0 for stage in self._job.stages}
        stages = [stage for trial in done for stage in trial.result.jobs[0].stages]
        found.steps = sum(max((stage.last_step or 0) - origins[stage.name], 0) for stage in stages)
        if reason := self._trials.interruption.reason:
            found.first_bad, found.message = None, f"{reason}; {plural(len(candidates.remaining()), 'commit')} left"
        for trial in done:
            if trial.commit == found.first_bad and (same := _failures(trial).get(self._signature)):
                found.causes = causes_in_commit(self._trials.repository, trial, same[0], done)
                break
        return found

    async def _confirm_ends(self, found: Bisection) -> str:
        trials, plan = self._trials, self._plan
        self._trials.progress(f"confirming the good end, {trials.repository.describe(found.good)}")
        stored = self._baselines.history.recent(100, plan.name) if self._baselines.history else []
        goods = []
        if len({each.run for each in stored if each.job == self._job.name and each.trusted}) >= MIN_RUNS:
            goods = await trials.repeat_good(plan, found.good, 1, self._baselines)
        if not goods or any(stage.no_baseline for stage in goods[0].result.jobs[0].stages):
            goods = await trials.learn(plan, found.good)
            self._baselines = BaselineProvider(baselines=baselines_of(goods))
        if failed := next((trial for trial in goods if trial.result.status != "passed"), None):
            return _failing_good_end(failed, trials.explain_failure(failed.result))
        self._trials.progress(f"confirming the bad end, {trials.repository.describe(found.bad)}")
        bads = await trials.repeat(plan, found.bad, 1, self._baselines)
        if bads[0].result.status == "passed":
            bads, self._noisy = await trials.repeat(plan, found.bad, _VOTES - 1, self._baselines), True
        if not all(map(_failures, bads)):
            problem = next(filter(None, (why_not_passed(each.result) for each in bads if not _failures(each))), "")
            fails = sum(bool(_failures(each)) for each in bads)
            rare = f"the fault does not reproduce: the bad commit failed in {fails} of {_VOTES} runs"
            return f"the bad commit could not be judged: {problem}" if problem else rare
        self._signature, (stage, finding) = next(iter(_failures(bads[0]).items()))
        found.failure = f"{stage.name}: {finding.check}: {finding.message}"
        self._trials.progress(f"looking for {found.failure}")
        check = builtin_checks().get(finding.check)
        is_timing = check is not None and "quiet-machine" in check.needs
        self._noisy |= is_timing or any(map(is_noisy, self._baselines.served))
        self._narrow(stage, finding)
        return ""

    def _narrow(self, failed: StageResult, finding: Finding) -> None:
        """Cuts the plan down to the stages and steps that are needed to reproduce the failure."""
        needed, stages = {failed.name}, []
        whole_run = [name for name, check in builtin_checks().items() if "whole-run" in check.needs]
        can_end_early = failed.status == "regressed" and finding.check not in whole_run
        for stage in reversed(self._job.stages):
            if stage.name == failed.name and finding.step and can_end_early:
                seen_after = max(finding.step - (stage.info.from_step or 0), 1)
                self._borderline_step = finding.step + seen_after / 2 + 2
                bound = min(2 * seen_after + 10, stage.info.exit_after or 2**62)
                checks = stage.checks | dict.fromkeys(whole_run, False)
                stage = replace(stage, info=replace(stage.info, exit_after=bound), checks=checks)
            if stage.name in needed:
                needed.update(stage.needs)
                stages.append(replace(stage, retry_failures=0))
        self._plan = replace(self._plan, jobs=(replace(self._job, stages=tuple(reversed(stages))),))

    async def _search(self, candidates: Candidates, found: Bisection) -> None:
        slots = min(self._trials.cluster.pool.slots(stage.resources) for stage in self._plan.jobs[0].stages)
        while not self._trials.interruption.reason:
            commits = candidates.choose(max(1, min(slots, _MAX_AT_ONCE)))
            repeats = [] if commits else self._to_repeat(candidates)
            if not commits and not repeats:
                break
            found.rounds += 1
            what = f"trying {len(commits)}" if commits else "repeating the results that decide it"
            self._trials.progress(f"round {found.rounds}: {plural(len(candidates.remaining()), 'commit')} left; {what}")
            await self._round(commits or repeats, candidates, found, cancels=bool(commits))
        found.candidates = candidates.remaining()
        if len(found.candidates) == 1:
            found.first_bad = found.candidates[0]
            found.message = f"the first bad commit is {self._trials.repository.describe(found.first_bad)}"
        else:
            listed = "; ".join(map(self._trials.repository.describe, found.candidates[:20]))
            found.message = f"some commits cannot be judged, so the first bad one is any of: {listed}"

    def _to_repeat(self, candidates: Candidates) -> list[str]:
        """The commits on either side of the boundary whose results may be flukes, once for each vote they lack."""
        remaining = candidates.remaining()
        boundary = {remaining[-1], *(parent for commit in remaining for parent in candidates.parents[commit])}
        doubtful = [each for each in sorted(boundary) if self._noisy or each in self._borderline]
        tried = [commit for commit in doubtful if candidates.answer(commit) in ("good", "bad")]
        return [commit for commit in tried for _ in range(_VOTES - len(candidates.answers[commit]))]

    async def _round(self, commits: list[str], candidates: Candidates, found: Bisection, cancels: bool) -> None:
        trials = [Trial.of(self._plan, commit) for commit in commits]
        runs = [self._trials.run(self._plan, trial, self._baselines) for trial in trials]
        for finished in asyncio.as_completed(runs):
            trial = await finished
            if trial.result.status == "cancelled":
                continue
            answer = self._answer(trial)
            candidates.record(trial.commit, answer)
            if answer == "skip":
                found.skipped[trial.commit] = why_not_passed(trial.result)
            self._trials.progress(f"  {answer:<4} {self._trials.repository.describe(trial.commit)}")
            remaining = set(candidates.remaining())
            for other in trials if cancels else ():
                if other.commit not in remaining and other.result.ended is None:
                    other.cancel("another trial has ruled this commit out")

    def _answer(self, trial: Trial) -> Answer:
        same = _failures(trial).get(self._signature) if self._signature else None
        if same and (same[1].step or 0) > self._borderline_step:
            self._borderline.add(trial.commit)
        return "bad" if same else "good" if trial.result.status == "passed" else "skip"


def _failing_good_end(trial: Trial, reason: str) -> str:
    packages = [change for stage in trial.result.jobs[0].stages for change in stage.changed_packages]
    if packages and _failures(trial):
        return f"the good commit fails now too, so a package is at fault, not a commit: {'; '.join(packages)}"
    return f"the good commit does not pass: {reason}"
