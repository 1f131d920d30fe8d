"""Judges one revision against another, with no history."""

import asyncio
import re
from dataclasses import replace
from functools import partial

from farm.backends.ray.session import run_on_ray
from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.driver.runs import open_run
from farm.driver.secrets import require_secrets
from farm.model.plan import Plan
from farm.model.result import RunResult, StageResult
from farm.revisions.repository import Repository
from farm.revisions.trials import Trial, Trials, baselines_of


def compare(plan: Plan, options: Options, base: str, head: str | None, runs: int | None) -> RunResult:
    repository = Repository(plan.folder)
    base, head = repository.resolve(base), head and repository.resolve(head)
    require_secrets(plan)
    # If the base gives no baseline, a pass would mean nothing.
    options = replace(options, commit=head, require_baseline=True)
    with open_run(replace(plan, webhook=None, concurrency=None), options, None) as run:
        run.result.base = base

        async def work(cluster: Cluster) -> None:
            # Warnings at the base must not keep it from being a baseline, so it is never run strictly.
            lenient = Options(interruption=options.interruption)
            with Trials(cluster, lenient, repository, plan, run.folder.trials) as trials:
                options.say(f"learning the base, {repository.describe(base)}")
                learned = await trials.learn(plan, base, runs)
                run.result.notices.append(f"judged against {len(learned)} runs of {repository.describe(base)}")
                run.result.notices += [
                    f"{path} looks like an earlier run's output, but both revisions got it because the base needs it"
                    for path in trials.data.asked_for
                ]
                problems = dict.fromkeys(filter(None, (trials.explain_failure(trial.result) for trial in learned)))
                run.result.notices += [f"at the base, {problem}" for problem in list(problems)[:3]]
                run.plan = await asyncio.to_thread(trials.on_copy, run.plan, head, "head")
                missing = {job.name: _why_no_baseline(trials, learned, job.name) for job in plan.jobs}
                alike = partial(_crashed_alike, learned)
                provider = BaselineProvider(baselines=baselines_of(learned), why_missing=missing, crashed_alike=alike)
                await run.sweep(cluster, provider)

        run_on_ray(plan, options, work)
    return run.result


def _crashed_alike(learned: list[Trial], job: str, stage: StageResult) -> bool:
    """A crash that every run of the base shares, such as for lack of data, says nothing about the change."""
    stages = (pair for trial in learned for pair in trial.result.all_stages())
    return {_failure(each) for its, each in stages if (its.name, each.name) == (job, stage.name)} == {_failure(stage)}


def _failure(stage: StageResult) -> tuple[str, int | None, str]:
    # Each trial has folders of its own, so only the last part of a path is compared.
    message = re.sub(r"[^\s'\"]*/", "", stage.findings[0].message) if stage.findings else ""
    return stage.status, stage.last_step, message


def _why_no_baseline(trials: Trials, learned: list[Trial], job: str) -> str:
    results = (replace(each.result, jobs=[one for one in each.result.jobs if one.name == job]) for each in learned)
    if problem := next(filter(None, map(trials.explain_failure, results)), ""):
        return f"the base does not pass, so there is nothing to compare with: {problem}"
    return "the base's runs gave no baseline for this stage"
