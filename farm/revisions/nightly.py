"""`farm run --bisect`: names the commit behind each new failure, within a budget of time."""

from __future__ import annotations

import asyncio
from contextlib import closing
from typing import TYPE_CHECKING

from farm.backends.ray.session import Interruption
from farm.cli.live import say
from farm.reports.status_history import read_status_history
from farm.revisions.bisect import Bisector
from farm.revisions.repository import Repository
from farm.revisions.trials import Trials
from farm.util.errors import InputError
from farm.util.text import show_duration

if TYPE_CHECKING:
    from farm.backends.ray.cluster import Cluster
    from farm.driver.runs import Run
    from farm.history.store import History


async def name_commits(cluster: Cluster, interruption: Interruption, run: Run, history: History) -> None:
    result, budget = run.result, run.options.bisect_budget or 0
    status_history = read_status_history(history, result.suite, before=result.started)
    clock = Interruption()
    interruption.listeners.append(clock.request)
    timer = asyncio.get_running_loop().call_later(
        budget, clock.request, f"its budget of {show_duration(budget)} ran out"
    )
    for plan, job in zip(run.plan.jobs, result.jobs, strict=True):
        stage = next((each for each in job.stages if each.status in ("regressed", "crashed")), None)
        if stage is None:
            continue
        if since := status_history.failing_since(job.name):
            stage.notices.append(f"not bisected: it has failed since run {since}, which `farm bisect --run` takes")
            continue
        good, bad = stage.last_good_commit, result.commit
        if not good or not bad or good == bad or clock.reason:
            same = "the commit is that of the last good run" if good and bad else "no good commit is on record"
            stage.notices.append(f"not bisected: {clock.reason or same}")
            continue
        try:
            folder = run.folder.trials / run.folder.stage(job.name, stage.name).path.parent.name
            with closing(Trials(cluster, clock, Repository(run.plan.folder), folder)) as trials:
                found = await Bisector(trials, run.plan, plan, history, say).run(good, bad)
            stage.first_bad = found.first_bad
            stage.notices.append(f"bisected: {found.message}")
        except InputError as error:
            stage.notices.append(f"not bisected: {error}")
    timer.cancel()
    result.interrupted = bool(interruption.reason)
