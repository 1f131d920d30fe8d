"""`farm compare` and `farm bisect`."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farm.cli import arguments
from farm.driver.options import Options
from farm.util.errors import InputError
from farm.util.excerpts import printable
from farm.util.text import show_names

if TYPE_CHECKING:
    from farm.backends.ray.cluster import Cluster
    from farm.backends.ray.session import Interruption
    from farm.history.store import History
    from farm.revisions.bisect import Bisection


def compare(
    suite: arguments.Suite,
    base: Annotated[str, Argument(metavar="BASE", help="The revision to learn from.", show_default=False)],
    head: Annotated[
        str | None, Argument(metavar="[HEAD]", help="Default: the working tree.", show_default=False)
    ] = None,
    runs: Annotated[
        int | None, Option(min=3, metavar="N", help="Of the base. Default: 3, or 8 if they differ.")
    ] = None,
    out: arguments.Out = None,
    select: arguments.Select = None,
    address: arguments.Address = None,
    num_cpus: arguments.NumCpus = None,
    num_gpus: arguments.NumGpus = None,
    cpu: arguments.Cpu = False,
) -> None:
    """Judge a change against its base, with no history."""
    from farm.cli.run import published
    from farm.revisions.compare import compare as compare_revisions
    from farm.suite.loader import load_plan

    plan = load_plan(suite, select=select or (), cpu=cpu)
    options = Options(out=out, address=address, num_cpus=num_cpus, num_gpus=num_gpus)
    raise Exit(published(lambda: compare_revisions(plan, options, base, head, runs)).exit_status)


def bisect(
    suite: arguments.Suite,
    select: Annotated[str | None, Option("-k", metavar="JOB", help="The job that fails.")] = None,
    good: Annotated[str | None, Option(metavar="REV", help="A revision at which it passes.")] = None,
    bad: Annotated[str | None, Option(metavar="REV", help="A later one at which it fails. Default: HEAD.")] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Take both from this failed run's history.")] = None,
    as_json: arguments.AsJson = False,
    out: arguments.Out = None,
    history: arguments.HistoryAt = None,
    address: arguments.Address = None,
    num_cpus: arguments.NumCpus = None,
    num_gpus: arguments.NumGpus = None,
    cpu: arguments.Cpu = False,
) -> None:
    """Name the commit that broke a job. Exit 0 if one is named, else 3."""
    from farm.backends.ray.session import expect_secrets, in_session
    from farm.history.store import History
    from farm.model.paths import make_home
    from farm.model.result import new_run_id
    from farm.revisions.bisect import Bisection, Bisector
    from farm.revisions.repository import Repository
    from farm.revisions.trials import Trials
    from farm.suite.loader import load_plan

    plan = load_plan(suite, select=[select] if select else (), cpu=cpu)
    jobs = [job for job in plan.jobs if job.name == select] or plan.jobs
    if len(jobs) > 1:
        raise InputError(f"name one job with -k; these match: {show_names(job.name for job in jobs)}")
    if (good is None) == (run is None):
        raise InputError("give either --good REV, or --run RUN to take the ends from history")
    repository = Repository(plan.folder)
    expect_secrets(plan)
    with ExitStack() as stack:
        store = None
        with ExitStack() if run or history else suppress(InputError):
            store = stack.enter_context(closing(History(history, create=False)))
        changes: list[str] = []
        if run and store:
            good, bad, changes = _ends_in_history(store, run, jobs[0].name)
        ends = repository.resolve(good or ""), repository.resolve(bad or "HEAD")

        async def work(cluster: Cluster, interruption: Interruption) -> tuple[Bisection, bool]:
            folder = out.absolute() if out else make_home() / "bisections" / new_run_id()
            with closing(Trials(cluster, interruption, repository, folder)) as trials:
                _tell(f"the trials' logs go to {folder}")
                return await Bisector(trials, plan, jobs[0], store, _tell).run(*ends), bool(interruption.reason)

        if run and ends[0] == ends[1]:
            what = f"it follows these changes: {'; '.join(changes)}" if changes else "no package changed either"
            message = f"no commit is at fault, since the last good run had the same one; {what}"
            found, interrupted = Bisection(jobs[0].name, *ends, message=message), False
        else:
            repository.between(*ends)
            found, interrupted = in_session(plan, Options(address=address, num_cpus=num_cpus, num_gpus=num_gpus), work)
    print(json.dumps(asdict(found), indent=1) if as_json else printable(found.message))
    raise Exit(130 if interrupted else 0 if found.first_bad else 3)


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _ends_in_history(store: History, run: str, job: str) -> tuple[str, str, list[str]]:
    from farm.driver.run_lookup import run_id

    stages = store.stages_of(run_id(run))
    failed = next((each for each in stages if each.job == job and each.status in ("regressed", "crashed")), None)
    if failed is None:
        raise InputError(f"{job} did not fail in run {run}")
    now, good = store.provenances(failed)
    if good is None or not good.commit or not now.commit:
        raise InputError(f"the history has no good run of {job}, with its commit, before run {run}; give --good")
    return good.commit, now.commit, now.changes_since(good)
