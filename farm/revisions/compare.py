"""Judges one revision against another, with no history."""

import asyncio
from dataclasses import replace

from farm.backends.ray.session import run_on_ray
from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.driver.runs import open_run, require_secrets
from farm.model.plan import Plan
from farm.model.result import RunResult
from farm.revisions.repository import Repository
from farm.revisions.trials import Trials, baselines_of, on_copy, why_not_passed


def compare(plan: Plan, options: Options, base: str, head: str | None, runs: int | None) -> RunResult:
    repository = Repository(plan.folder)
    base, head = repository.resolve(base), head and repository.resolve(head)
    require_secrets(plan)
    # If the base gives no baseline, a pass would mean nothing.
    options = replace(options, commit=head, require_baseline=True)
    with open_run(replace(plan, webhook=None, concurrency=None), options, None) as run:

        async def work(cluster: Cluster) -> None:
            # Warnings at the base must not keep it from being a baseline, so it is never run strictly.
            with Trials(cluster, Options(interruption=options.interruption), repository, run.folder.trials) as trials:
                options.say(f"learning the base, {repository.describe(base)}")
                learned = await trials.learn(plan, base, runs)
                run.result.notices.append(f"judged against {len(learned)} runs of {repository.describe(base)}")
                problems = dict.fromkeys(filter(None, (why_not_passed(trial.result) for trial in learned)))
                run.result.notices += [f"at the base, {problem}" for problem in list(problems)[:3]]
                if head:
                    await asyncio.to_thread(repository.copy, head, trials.copies / "head")
                    run.plan = on_copy(run.plan, repository, trials.copies / "head")
                await run.sweep(cluster, BaselineProvider(baselines=baselines_of(learned)))

        run_on_ray(plan, options, work)
    return run.result
