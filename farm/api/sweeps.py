"""Runs a suite."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from farm.api.arguments import PathLike, texts
from farm.api.run_lookup import plan_rerun
from farm.backends.ray.session import run_on_ray
from farm.driver.baselines import BaselineProvider
from farm.driver.cluster import Cluster
from farm.driver.options import Options
from farm.driver.pruning import prune_after_run
from farm.driver.runs import Run, open_run
from farm.driver.secrets import hide_secrets, require_secrets
from farm.history import open_history
from farm.model.plan import Plan
from farm.model.result import RunResult
from farm.remote.client import RemoteRun
from farm.revisions.blame import bisect_new_failures
from farm.suite.loader import load_plan
from farm.util.advice import rewording_errors
from farm.util.errors import InputError

# A process has one Ray connection and one `farm` logger, so calls from several threads take turns.
_ONE_AT_A_TIME = threading.Lock()


@rewording_errors("python")
def run(
    suite: PathLike,
    *,
    select: Sequence[str] | None = None,
    repeat: int = 1,
    out: PathLike | None = None,
    address: str | None = None,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    cpu: bool = False,
    strict: bool = False,
    fail_fast: bool = False,
    history: PathLike | None = None,
    record: bool = True,
    require_baseline: bool = False,
) -> RunResult:
    """Runs a suite as `farm run` does, and returns what its result.json holds. The arguments are that command's flags.

    A regression is a result, not an exception. InputError means that the suite or an argument is wrong, and FarmError
    that the farm could not run it. After Ctrl-C, the jobs are stopped and the reports written before it is raised.
    """
    options = Options(
        repeat=repeat,
        out=None if out is None else Path(out),
        address=address,
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        cpu=cpu,
        strict=strict,
        fail_fast=fail_fast,
        history=None if history is None else os.fspath(history),
        record=record,
        require_baseline=require_baseline,
    )
    plan = plan_for(Path(suite), texts(select), options)
    if not options.is_remote:
        return run_plan(plan, options)
    remote = RemoteRun.submit(plan, options)
    try:
        remote.follow(lambda output: None)
    except KeyboardInterrupt:
        remote.stop()
        remote.follow(lambda output: None)
        remote.fetch()
        raise
    remote.fetch()
    prune_after_run(plan, options)
    return remote.result()


def plan_for(suite: Path, select: Sequence[str], options: Options, rerun_failed: bool = False) -> Plan:
    """Reads the suite and chooses its jobs. Options that cannot work are refused here, before anything starts."""
    if options.repeat < 1:
        raise InputError(f"--repeat must be at least 1, not {options.repeat}")
    if options.address and (options.num_cpus, options.num_gpus) != (None, None):
        raise InputError("--num-cpus and --num-gpus size the embedded Ray, so they do not go with --address")
    plan = load_plan(suite, select=select, cpu=options.cpu)
    hide_secrets(plan, options)
    if rerun_failed:
        plan = plan_rerun(plan, load_plan(suite) if select else plan, options.out)
    if not plan.jobs:
        raise InputError("no job was selected: every one passed in the last run")
    return plan


def run_plan(plan: Plan, options: Options) -> RunResult:
    """Runs the plan `options.repeat` times, or until a run does not pass, and returns the last result."""
    require_secrets(plan)
    with _ONE_AT_A_TIME, ExitStack() as outer, ExitStack() as current:
        history = outer.enter_context(open_history(options.history, create=True)) if options.use_history else None
        runs: list[Run] = []

        def begin_next() -> None:
            current.close()
            if runs:
                options.before_repeat(runs[-1].folder)
            # The earlier repeats are there to make the baseline, so only the last one can be asked to have it.
            required = options.require_baseline and len(runs) + 1 == options.repeat
            runs.append(current.enter_context(open_run(plan, replace(options, require_baseline=required), history)))

        async def work(cluster: Cluster) -> None:
            while True:
                await runs[-1].sweep(cluster, BaselineProvider(history=history, writes=options.record))
                result = runs[-1].result
                failed = any(job.status != "passed" for job in result.own_jobs().values())
                if failed or result.interrupted or len(runs) == options.repeat:
                    break
                begin_next()
            if options.bisect_budget and history and not options.interruption.reason:
                await bisect_new_failures(cluster, runs[-1], history)

        # The first run begins before Ray does, so that a Ray that fails to start is recorded in its folder.
        begin_next()
        run_on_ray(plan, options, work)
    prune_after_run(plan, options)
    return runs[-1].result
