"""The two ways into a bisection: `farm bisect` for one job, and `farm run --bisect` for each new failure."""

import asyncio
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from farm.backends.ray.session import run_on_ray
from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.interruption import Interruption
from farm.driver.options import Options
from farm.driver.runs import Run
from farm.driver.secrets import require_secrets
from farm.model.paths import RunFolder, make_home, slug
from farm.model.plan import JobPlan, Plan
from farm.model.result import new_run_id
from farm.reports.causes import describe_cause
from farm.reports.status_history import read_status_history
from farm.revisions.bisect import Bisection, Bisector
from farm.revisions.repository import Repository
from farm.revisions.trials import Trials
from farm.util.errors import FarmError, InputError
from farm.util.log_file import logging_to
from farm.util.text import show_duration

if TYPE_CHECKING:
    from farm.history.store import History

log = logging.getLogger(__name__)


def bisect_job(plan: Plan, job: JobPlan, options: Options, history: "History | None", good: str, bad: str) -> Bisection:
    repository = Repository(plan.folder)
    ends = repository.resolve(good), repository.resolve(bad)
    # This refuses ends that cannot be bisected, before Ray is started for them.
    repository.between(*ends)
    require_secrets(plan)
    folder = options.out.absolute() if options.out else make_home() / "bisections" / new_run_id()
    folder.mkdir(parents=True, exist_ok=True)

    async def work(cluster: Cluster) -> Bisection:
        with Trials(cluster, options, repository, plan, folder) as trials:
            options.say(f"the trials' logs go to {folder}")
            return await Bisector(trials, plan, job, BaselineProvider(history=history)).run(*ends)

    with logging_to(RunFolder(folder).log):
        return run_on_ray(plan, options, work)


def bisect_past_run(plan: Plan, job: JobPlan, options: Options, history: "History", run: str) -> Bisection:
    """Bisects between a failed run's commit and that of the last good run before it."""
    stages = history.stages_of(run)
    failed = next((each for each in stages if each.job == job.name and each.status in ("regressed", "crashed")), None)
    if failed is None:
        raise InputError(f"{job.name} did not fail in run {run}")
    bad, good = history.provenances(failed)
    if good is None or not good.commit or not bad.commit:
        raise InputError(f"the history has no good run of {job.name}, with its commit, before run {run}; give --good")
    if good.commit != bad.commit:
        return bisect_job(plan, job, options, history, good.commit, bad.commit)
    changes = bad.changes_since(good)
    what = f"it follows these changes: {'; '.join(changes)}" if changes else "no package changed either"
    message = f"no commit is at fault, since the last good run had the same one; {what}"
    return Bisection(job.name, good.commit, bad.commit, message=message)


async def bisect_new_failures(cluster: Cluster, run: Run, history: "History") -> None:
    """Notes on each newly failed job the commit that broke it, as far as `bisect_budget` allows."""
    result, budget = run.result, run.options.bisect_budget or 0
    earlier = read_status_history(history, result.suite, before=result.started)
    stop = Interruption()
    timer = asyncio.get_running_loop().call_later(
        budget, stop.request, f"its budget of {show_duration(budget)} ran out"
    )
    options = replace(run.options, interruption=stop)
    suite = replace(run.plan, folder=options.folder_in_repository or run.plan.folder)

    async def bisect(job: JobPlan, good: str | None, bad: str | None) -> tuple[str | None, str]:
        if since := earlier.failing_since(job.name):
            raise InputError(f"it has failed since run {since}, which `farm bisect --run` takes")
        if stop.reason or not good or not bad:
            raise InputError(stop.reason or "no good commit is on record")
        if good == bad:
            raise InputError("the commit is that of the last good run")
        repository = Repository(suite.folder)
        if options.folder_in_repository and not repository.has(good):
            raise InputError(f"the good commit {good[:10]} is not among those that were submitted; use `farm bisect`")
        with Trials(cluster, options, repository, suite, run.folder.trials / slug(job.name)) as trials:
            bisector = Bisector(trials, suite, job, BaselineProvider(history=history))
            found = await bisector.run(repository.resolve(good), bad)
        return found.first_bad, "; ".join([f"bisected: {found.message}", *map(describe_cause, found.causes[:1])])

    with run.stoppable(), run.options.interruption.calling(stop.request):
        jobs = result.own_jobs()
        for plan in run.plan.jobs:
            job = jobs[plan.name]
            if stage := next((each for each in job.stages if each.failed), None):
                try:
                    stage.first_bad, notice = await bisect(plan, stage.last_good_commit, result.commit)
                except FarmError as error:
                    notice = f"not bisected: {error}"
                log.info("%s: %s", job.name, notice)
                stage.notices.append(notice)
    timer.cancel()
    result.interrupted = bool(run.options.interruption.reason)
